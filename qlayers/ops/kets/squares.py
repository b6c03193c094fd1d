"""Σ_r w_r X_r X_r† for matrices X_r, such as kets whose later subsystems are traced out."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.linalg.matmul import matmul
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operand, Operation


def squares(factors: Tensor, weights: Tensor) -> Tensor:
    flat = factors.flatten(0, -3)
    each = matmul(flat, flat.mH).view(*factors.shape[:-1], factors.shape[-2])
    return (each * weights[..., None, None]).sum(-3)


SQUARES = register(
    Operation(
        "squares",
        squares,
        operands={
            "factors": Operand("... tokens dim terms", operands.COMPLEX),
            "weights": operands.WEIGHTS._replace(optional=False, unless=None),
        },
        results={"result": Buffer("... dim dim", torch.complex64)},
        follows_precision=False,
    )
)
