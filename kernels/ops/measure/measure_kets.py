"""Measure a mixture ket by ket."""

from qlayers.backends import Call
from qlayers.kernels.common.chunking import in_pieces
from qlayers.kernels.measure import kets
from qlayers.kernels.pool.max_gradient import NO_MAXIMUM


def _row_bytes(call: Call) -> int:
    return 8 * call.tokens * (call.dim + 2 * call.operators + 96)


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    kets.measure(call)


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    kets.measure_backward(call, NO_MAXIMUM, call.tokens)
