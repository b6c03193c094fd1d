"""Measure a mixture ket by ket."""

from qlayers.backends import Call
from qlayers.kernels import amplitudes
from qlayers.kernels.confine import confine_for_mixture
from qlayers.kernels.dispatch import in_pieces
from qlayers.kernels.winners import NO_MAXIMUM


def _row_bytes(call: Call) -> int:
    return 8 * call.tokens * (call.dim + 2 * call.operators + 96)


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    confine_for_mixture(call, amplitudes.measure(call))


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    amplitudes.measure_backward(call, NO_MAXIMUM, call.tokens)
