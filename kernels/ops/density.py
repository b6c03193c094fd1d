"""The matrix of a mixture."""

from qlayers.backends import Call
from qlayers.kernels import mixtures


def forward(call: Call) -> None:
    mixtures.form_matrices(call, call.result)


def backward(call: Call) -> None:
    mixtures.pull_back_matrices(call, call.result_gradient)
