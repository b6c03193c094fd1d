"""The Hermitian matrices that `pack` stands for."""

import torch
from torch import Tensor

from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operand, Operation


def unpack(packed: Tensor) -> Tensor:
    half = packed / 2
    return torch.complex(half + half.mT, half - half.mT)


UNPACK = register(
    Operation(
        "unpack",
        unpack,
        operands={"packed": Operand("... dim dim", (torch.float32,))},
        results={"result": Buffer("... dim dim", torch.complex64)},
        follows_precision=False,
    )
)
