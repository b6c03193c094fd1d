"""A hidden quantum Markov model."""

from qlayers.backends import Call
from qlayers.kernels import steps


def forward(call: Call) -> None:
    steps.advance(call, call.last, call.states)


def backward(call: Call) -> None:
    steps.retreat(call, call.states)
