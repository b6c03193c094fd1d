"""The matrix of a mixture, complex or packed."""

from qlayers.backends import Call
from qlayers.kernels.matrix import mixture_matrix


def forward(call: Call) -> None:
    mixture_matrix.form_matrices(call, call.result)


def backward(call: Call) -> None:
    mixture_matrix.pull_back_matrices(call, call.result_gradient)
