"""Measure a few matrices by applying each to the vectors."""

from qlayers.backends import Call
from qlayers.kernels.confine import confine_for_matrices
from qlayers.kernels.gram import gram
from qlayers.kernels.images import images
from qlayers.kernels.launch import splits
from qlayers.kernels.measuring import vector_norms
from qlayers.kernels.peaks import row_peaks
from qlayers.kernels.tangent import tangent


def forward(call: Call) -> None:
    batch, dim, operators, norms = call.batch, call.dim, call.operators, vector_norms(call)
    images(call.matrices, call.vectors, norms, batch, operators, dim, True, splits(call), call.images)
    source = call.vectors, norms, call.images, batch * operators, dim
    tangent(*source, None, "repeated", dots=call.result, count=operators)
    confine_for_matrices(call)


def backward(call: Call) -> None:
    batch, dim, operators, norms = call.batch, call.dim, call.operators, vector_norms(call)
    upstream = call.result_gradient.view(batch, operators)
    if call.matrices_gradient is not None:
        peaks = row_peaks(upstream, batch, operators)
        gram(call.vectors, norms, upstream, peaks, dim, splits(call), call.matrices_gradient, shared=True)
    if call.vectors_gradient is not None:
        source = call.vectors, norms, call.images, operators, dim
        tangent(*source, call.vectors_gradient, "summed", gain=2.0, factors=upstream, count=batch)
