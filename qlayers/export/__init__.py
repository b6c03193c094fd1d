"""Rewriting an exported program on real parts. ONNX has no complex arithmetic, and Inductor makes no code for it.

The rewriting reads torch's own operators, so it serves every formula, and the user's complex code too. Nothing below
this package imports it: the hook in torch's ONNX exporter gets the rewriting from here.
"""

from qlayers import _torch_workarounds
from qlayers.export.lowering import lower

_torch_workarounds.onnx_rewrites.append(lower)
