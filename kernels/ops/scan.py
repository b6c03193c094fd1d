"""Every state of a linear recurrence."""

import torch

from qlayers.backends import Call
from qlayers.kernels import steps


def forward(call: Call) -> None:
    steps.advance(call, torch.empty_like(call.start), call.result)


def backward(call: Call) -> None:
    steps.retreat(call, call.result)
