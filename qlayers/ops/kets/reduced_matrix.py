"""Σ_r w_r X_r X_r† for matrices X_r. That is the state of kets whose later subsystems are traced out."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operand, Operation, Work, register


def reduced_matrix(factors: Tensor, weights: Tensor) -> Tensor:
    return ((factors @ factors.mH) * weights[..., None, None]).sum(-3)


def work(batch: int, tokens: int, dim: int, terms: int, real: bool = False) -> Work:
    kets = batch * tokens
    return Work(2.5 * kets * dim * operands.padded(dim) * terms, kets * dim * (terms + dim), 0, kets)


REDUCED_MATRIX = register(
    Operation(
        "reduced_matrix",
        reduced_matrix,
        operands={
            "factors": Operand("... tokens dim terms", operands.COMPLEX),
            "weights": operands.WEIGHTS._replace(optional=False, unless=None),
        },
        results={"result": Buffer("... dim dim", torch.complex64)},
        work=work,
        follows_precision=False,
    )
)
