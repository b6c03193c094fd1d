"""Rewriting an exported program on real parts. ONNX has no complex arithmetic, and Inductor makes no code for it.

The rewriting reads torch's own operators, so it serves every formula, and the user's complex code too.
"""
