"""QPIN, a quantum-probability network for sarcasm in conversations: `model.py` is the net, the rest runs it."""
