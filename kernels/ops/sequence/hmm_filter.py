"""A hidden quantum Markov model."""

from qlayers.backends import Call
from qlayers.kernels.sequence import scan


def forward(call: Call) -> None:
    scan.advance(call, call.last, call.states)


def backward(call: Call) -> None:
    scan.retreat(call, call.states)
