"""(M + M†) / 2."""

import torch

from qlayers.ops import operands
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operation
from qlayers.runtime.tensors import hermitian_part

HERMITIAN = register(
    Operation(
        "hermitian",
        hermitian_part,
        operands={"matrices": operands.MATRICES},
        results={"result": Buffer("... dim dim", torch.complex64)},
        follows_precision=False,
    )
)
