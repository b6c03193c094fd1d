"""The packed matrix of a mixture."""

import torch

from qlayers.backends import Call
from qlayers.kernels import mixtures
from qlayers.kernels.hermitian import convert


def forward(call: Call) -> None:
    mixtures.form_matrices(call, call.result)


def backward(call: Call) -> None:
    upstream = torch.empty_like(call.result_gradient, dtype=torch.complex64)
    convert(call.result_gradient, upstream, call.batch, call.dim)
    mixtures.pull_back_matrices(call, upstream)
