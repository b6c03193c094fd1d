"""EFNN, sentiment from entangled pairs of modalities: `model.py` is the net, and `command.py` runs it."""
