"""Every state of a linear recurrence."""

import torch

from qlayers.backends import Call
from qlayers.kernels.sequence import scan


def forward(call: Call) -> None:
    scan.scan_forward(call, torch.empty_like(call.start), call.result)


def backward(call: Call) -> None:
    scan.scan_backward(call, call.result)
