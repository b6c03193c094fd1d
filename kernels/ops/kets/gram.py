"""The packed matrix of a mixture."""

import torch

from qlayers.backends import Call
from qlayers.kernels.matrix import mixture_matrix
from qlayers.kernels.matrix.hermitian import convert


def forward(call: Call) -> None:
    mixture_matrix.form_matrices(call, call.result)


def backward(call: Call) -> None:
    upstream = torch.empty_like(call.result_gradient, dtype=torch.complex64)
    convert(call.result_gradient, upstream, call.batch, call.dim)
    mixture_matrix.pull_back_matrices(call, upstream)
