"""The matrix of a mixture, complex or packed."""

import torch

from qlayers.backends import Call
from qlayers.kernels.matrix import mixture_matrix
from qlayers.kernels.matrix.hermitian import convert


def forward(call: Call) -> None:
    mixture_matrix.form_matrices(call, call.result)


def backward(call: Call) -> None:
    upstream = call.result_gradient
    if not upstream.is_complex():
        upstream = torch.empty_like(upstream, dtype=torch.complex64)
        convert(call.result_gradient, upstream, call.batch, call.dim)
    mixture_matrix.pull_back_matrices(call, upstream)
