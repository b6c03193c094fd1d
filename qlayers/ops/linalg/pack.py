"""Re H + Im H for the Hermitian part H of each matrix. Its symmetric part is Re H, and the rest is Im H."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operation
from qlayers.runtime.tensors import hermitian_part


def pack(matrices: Tensor) -> Tensor:
    hermitian = hermitian_part(matrices)
    return hermitian.real + hermitian.imag


PACK = register(
    Operation(
        "pack",
        pack,
        operands={"matrices": operands.MATRICES},
        results={"result": Buffer("... dim dim", torch.float32)},
        follows_precision=False,
    )
)
