"""The Hermitian part of matrices, which is its own adjoint."""

from qlayers.backends import Call
from qlayers.kernels.matrix.hermitian import convert


def forward(call: Call) -> None:
    convert(call.matrices, call.result, call.batch, call.dim)


def backward(call: Call) -> None:
    convert(call.result_gradient, call.matrices_gradient, call.batch, call.dim)
