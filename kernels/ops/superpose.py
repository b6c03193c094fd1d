"""A superposition of tokens."""

from qlayers.backends import Call
from qlayers.kernels.superpose import superpose, unsuperpose
from qlayers.kernels.tokens import NO_TABLE


def forward(call: Call) -> None:
    superpose(call, NO_TABLE)


def backward(call: Call) -> None:
    unsuperpose(call, NO_TABLE, call.amplitude_gradient, call.phase_gradient)
