"""Measure matrices against projectors."""

from qlayers.backends import Call
from qlayers.kernels import measuring
from qlayers.kernels.confine import confine_for_matrices
from qlayers.kernels.dispatch import in_pieces


def _row_bytes(call: Call) -> int:
    return 4 * call.dim * (call.dim + 16) + call.operators * (call.dim // 16 + 4)


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    measuring.expect(call, False)
    confine_for_matrices(call)


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    measuring.expect_backward(call, call.matrices_gradient)
