"""The Hermitian part H of each matrix, as a complex matrix or packed as the real Re H + Im H.

For a complex result, a real operand is read as packed: its symmetric part is Re H, and the rest is Im H. For packed
matrices, tr(ρσ) is a plain dot product. If the operand and the result are both real, H is the symmetric part.
"""

import torch
from torch import Tensor

from qlayers.runtime.record import Buffer, Operand, Operation, name_of, register
from qlayers.runtime.stages import emit
from qlayers.runtime.tensors import hermitian_part, parts


def pack(matrices: Tensor) -> Tensor:
    real, imaginary = (parts(matrices) / 2).unbind(-1)
    return real + imaginary + (real - imaginary).mT


def unpack(packed: Tensor) -> Tensor:
    half = packed / 2
    return torch.complex(half + half.mT, half - half.mT)


def convert_hermitian(matrices: Tensor, dtype: str) -> Tensor:
    if matrices.is_complex() == dtype.startswith("complex"):
        return hermitian_part(matrices)
    return pack(matrices) if matrices.is_complex() else unpack(matrices)


CONVERT_HERMITIAN: Operation = register(
    Operation(
        "convert_hermitian",
        convert_hermitian,
        operands={"matrices": Operand("... dim dim", (torch.complex64, torch.float32))},
        options={"dtype": ("complex64", "float32")},
        results={"result": Buffer("... dim dim", "dtype")},
        adjoint=lambda call: [emit(CONVERT_HERMITIAN, call.result_gradient, name_of(call.matrices.dtype))],
        follows_precision=False,
    )
)
