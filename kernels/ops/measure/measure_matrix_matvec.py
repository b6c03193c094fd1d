"""Measure a few matrices by applying each to the vectors."""

from qlayers.backends import Call
from qlayers.kernels.common.launch import splits
from qlayers.kernels.common.row_absmax import row_peaks
from qlayers.kernels.kets.normalize_bwd import normalize_backward
from qlayers.kernels.matrix.hermitian_matvec import images
from qlayers.kernels.matrix.outer_sum import gram
from qlayers.kernels.measure.matrices import vector_norms


def forward(call: Call) -> None:
    batch, dim, operators, norms = call.batch, call.dim, call.operators, vector_norms(call)
    images(call.matrices, call.vectors, norms, batch, operators, dim, True, splits(call), call.images)
    source = call.vectors, norms, call.images, batch * operators, dim
    normalize_backward(*source, None, "repeated", dots=call.result, count=operators)


def backward(call: Call) -> None:
    batch, dim, operators, norms = call.batch, call.dim, call.operators, vector_norms(call)
    upstream = call.result_gradient.view(batch, operators)
    if call.matrices_gradient is not None:
        peaks = row_peaks(upstream, batch, operators, 256)
        gram(call.vectors, norms, upstream, peaks, dim, splits(call), call.matrices_gradient, shared=True)
    if call.vectors_gradient is not None:
        source = call.vectors, norms, call.images, operators, dim
        normalize_backward(*source, call.vectors_gradient, "summed", gain=2.0, factors=upstream, count=batch)
