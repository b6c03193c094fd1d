"""A hidden quantum Markov model."""

import torch

from qlayers.backends import Call
from qlayers.kernels import steps


def forward(call: Call) -> None:
    last = torch.empty_like(call.start)
    steps.advance(call, last, call.states)
    call.last.copy_(last)


def backward(call: Call) -> None:
    steps.retreat(call, call.states)
