"""A superposition of tokens."""

from qlayers.backends import Call
from qlayers.kernels.kets.superpose import superpose, superpose_backward
from qlayers.kernels.kets.table_rows import NO_TABLE


def forward(call: Call) -> None:
    superpose(call, NO_TABLE)


def backward(call: Call) -> None:
    superpose_backward(call, NO_TABLE, call.amplitude_gradient, call.phase_gradient)
