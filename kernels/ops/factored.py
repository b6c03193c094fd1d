"""Measure a mixture ket by ket."""

from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels import matmul, measuring, mixtures
from qlayers.kernels.confine import confine_for_mixture
from qlayers.kernels.dispatch import in_pieces
from qlayers.kernels.launch import floats, splits
from qlayers.kernels.pack import pack
from qlayers.kernels.peaks import both_peaks


def _row_bytes(call: Call) -> int:
    return 8 * call.tokens * (call.dim + call.operators + 64)


def _ket_planes(call: Call, norms: Tensor) -> Tensor:
    return pack(call.kets, call.mask, norms, call.batch * call.tokens, call.dim, False, splits(call))


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    kets = _ket_planes(call, call.norms)
    weights, vectors = mixtures.coefficients_of(call)[0], measuring.vector_planes(call)[0]
    matmul.born(kets, vectors, weights, call.tokens, call.weighting != "length", call.amplitudes, call.result)
    confine_for_mixture(call, weights)


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    weights, largest = mixtures.coefficients_of(call)
    by_row, by_operator = both_peaks(call.result_gradient, largest, call.batch, call.operators)
    vectors, vector_norms = measuring.vector_planes(call)
    if mixtures.wants_gradients(call):
        incoming = mixtures.room_for_images(call)
        measuring.born_to_kets(call, call.tokens, by_row, vectors, incoming)
        mixtures.pull_back(call, weights, incoming)
    del vectors
    if call.vectors_gradient is not None:
        kets = _ket_planes(call, floats(weights, call.batch, call.tokens))
        measuring.born_to_vectors(call, call.tokens, weights, by_operator, kets, vector_norms)
