"""Measure matrices against projectors."""

from qlayers.backends import Call
from qlayers.kernels.common.chunking import in_pieces
from qlayers.kernels.measure import matrices


def _row_bytes(call: Call) -> int:
    return 4 * call.dim * (call.dim + 16) + call.operators * (call.dim // 16 + 4)


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    matrices.expect(call, False)


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    matrices.expect_backward(call, call.matrices_gradient)
