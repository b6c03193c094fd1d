"""Unpack Hermitian matrices. The adjoint packs."""

from qlayers.backends import Call
from qlayers.kernels.matrix.hermitian import convert


def forward(call: Call) -> None:
    convert(call.packed, call.result, call.batch, call.dim)


def backward(call: Call) -> None:
    convert(call.result_gradient, call.packed_gradient, call.batch, call.dim)
