"""Measure the product of two kets."""

from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.chunking import in_pieces
from qlayers.kernels.common.launch import floats, parts_of, splits
from qlayers.kernels.common.sort_padding import Order, compact
from qlayers.kernels.kets.kronecker import Factors, kronecker, pull_back_factors
from qlayers.kernels.kets.normalize_fwd import empty_planes, measure_norms, pack_vectors
from qlayers.kernels.measure import split_fp16_gemm
from qlayers.kernels.measure.kets_bwd_prologue import backward_operands
from qlayers.kernels.measure.matrices import pull_back_vectors
from qlayers.kernels.pool.max_gradient import NO_MAXIMUM


def _row_bytes(call: Call) -> int:
    return 16 * (call.first_dim * call.second_dim + call.operators + 64)


def _factors(call: Call) -> Factors:
    return Factors((call.first, call.second), call.norms.view(2, -1).unbind(), (call.first_dim, call.second_dim))


def _planes(call: Call, factors: Factors, order: Order | None = None) -> Tensor:
    return kronecker(
        factors,
        empty_planes(call.first, call.batch, parts_of(call.first) * call.vectors.shape[1], splits(call)),
        order=order,
    )


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    factors = _factors(call)
    for kets, norms, dim in zip(*factors, strict=True):
        measure_norms(kets, None, None, norms, call.batch, 0, dim)
    planes = _planes(call, factors), pack_vectors(call.vectors, splits(call))
    split_fp16_gemm.born_rule(
        *planes, factors.norms[0], None, 1, True, call.amplitudes, call.result, parts_of(call.first)
    )


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    factors, parts = _factors(call), parts_of(call.first)
    width, columns = parts * call.operators, parts * call.vectors.shape[1]
    wanted = call.first_gradient is not None or call.second_gradient is not None
    joint = floats(call.vectors, call.batch, columns) if wanted else None
    # The first factor's norms, which come first, tell which products are padding.
    order = compact(call.norms, call.batch, 1, width * columns)
    planes = None if call.vectors_gradient is None else _planes(call, factors, order)
    to_kets, to_vectors, vector_norms = backward_operands(
        Call(**vars(call), tokens=1, kets=None), None, wanted, planes, order, NO_MAXIMUM, 1
    )
    terms = split_fp16_gemm.backward_products(to_kets, to_vectors, call.norms, order, width, columns, joint)
    if joint is not None:
        pull_back_factors(call, factors, joint, 2.0)
    if terms is not None:
        pull_back_vectors(call, vector_norms, terms, "paired")
