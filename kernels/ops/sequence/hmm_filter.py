"""A hidden quantum Markov model."""

import torch

from qlayers.backends import Call
from qlayers.kernels.sequence import scan


def forward(call: Call) -> None:
    last = torch.empty_like(call.start)
    scan.advance(call, last, call.states)
    call.last.copy_(last)


def backward(call: Call) -> None:
    scan.retreat(call, call.states)
