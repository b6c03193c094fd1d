"""A hidden quantum Markov model."""

from qlayers.backends import Call
from qlayers.kernels.sequence import scan


def forward(call: Call) -> None:
    scan.scan_forward(call, call.last, call.states)


def backward(call: Call) -> None:
    scan.scan_backward(call, call.states)
