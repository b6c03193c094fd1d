"""The diagonal of the product of two matrices' Hermitian parts, which are never stored."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operation, register
from qlayers.runtime.tensors import hermitian_part


def dense_diagonal(first: Tensor, second: Tensor) -> Tensor:
    return (hermitian_part(first) * hermitian_part(second).conj()).sum(-1)


MATRIX_PRODUCT_DIAGONAL = register(
    Operation(
        "matrix_product_diagonal",
        dense_diagonal,
        operands={"first": operands.MATRICES, "second": operands.MATRICES},
        results={"result": Buffer("... dim", torch.complex64)},
        follows_precision=False,
    )
)
