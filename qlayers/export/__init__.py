"""Rewrites exported programs to use real tensors only, since neither ONNX nor Inductor has complex kernels.

The rewriting works on torch's own operators, so it covers every formula and the user's complex code too. No lower layer
of qlayers imports this package. Instead, it registers itself with the hook in torch's ONNX exporter.
"""

from qlayers import _torch_workarounds
from qlayers.export.lowering import lower

_torch_workarounds.onnx_rewrites.append(lower)
