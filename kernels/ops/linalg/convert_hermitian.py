"""The Hermitian part of matrices, complex or packed."""

from qlayers.backends import Call
from qlayers.kernels.matrix.hermitian import convert


def forward(call: Call) -> None:
    convert(call.matrices, call.result, call.batch, call.dim)
