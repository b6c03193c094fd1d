"""ONNX has no complex arithmetic, so a program is rewritten on real parts just before torch translates it.

The rewriting reads torch's own operators, so it serves every formula, and the user's complex code too.
"""
