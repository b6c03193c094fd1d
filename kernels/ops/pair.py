"""Measure the product of two kets."""

from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels import matmul
from qlayers.kernels.compact import Order, compact
from qlayers.kernels.dispatch import in_pieces
from qlayers.kernels.kronecker import Factors, kronecker, pull_back_factors
from qlayers.kernels.launch import floats, splits
from qlayers.kernels.measuring import pull_back_vectors
from qlayers.kernels.pack import empty_planes, measure_norms, pack_vectors
from qlayers.kernels.weigh import weigh
from qlayers.kernels.winners import NO_MAXIMUM


def _row_bytes(call: Call) -> int:
    return 16 * (call.first_dim * call.second_dim + call.operators + 64)


def _factors(call: Call) -> Factors:
    return Factors((call.first, call.second), call.norms.view(2, -1).unbind(), (call.first_dim, call.second_dim))


def _planes(call: Call, factors: Factors, order: Order | None = None) -> Tensor:
    return kronecker(
        factors, empty_planes(call.first, call.batch, 2 * call.vectors.shape[1], splits(call)), order=order
    )


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    factors = _factors(call)
    for kets, norms, dim in zip(*factors, strict=True):
        measure_norms(kets, None, None, norms, call.batch, 0, dim)
    planes = _planes(call, factors), pack_vectors(call.vectors, splits(call))
    matmul.born(*planes, factors.norms[0], None, 1, True, call.amplitudes, call.result)


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    factors, width = _factors(call), 2 * call.vectors.shape[1]
    wanted = call.first_gradient is not None or call.second_gradient is not None
    joint = floats(call.vectors, call.batch, width) if wanted else None
    # The first factor's norms, which come first, tell which products are padding.
    order = compact(call.norms, call.batch, 1, 2 * call.operators * width)
    planes = None if call.vectors_gradient is None else _planes(call, factors, order)
    to_kets, to_vectors, vector_norms = weigh(
        Call(**vars(call), tokens=1, kets=None), None, wanted, planes, order, NO_MAXIMUM, 1
    )
    terms = matmul.combine(to_kets, to_vectors, call.norms, order, call.operators, width, joint)
    if joint is not None:
        pull_back_factors(call, factors, joint, 2.0)
    if terms is not None:
        pull_back_vectors(call, vector_norms, terms, "paired")
