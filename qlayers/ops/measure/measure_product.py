"""Measure unit(first) ⊗ unit(second), which is never stored."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import confined, squared_overlaps, unit
from qlayers.ops.measure import measure_kets
from qlayers.runtime.record import Buffer, Operand, Operation, Work, register
from qlayers.runtime.tensors import kron


def pair(first: Tensor, second: Tensor, vectors: Tensor) -> Tensor:
    return confined(squared_overlaps(kron(unit(first), unit(second)), unit(vectors)))


def work(batch: int, first_dim: int, second_dim: int, operators: int, real: bool) -> Work:
    return measure_kets.work(batch, 1, first_dim * second_dim, operators, real)


MEASURE_PRODUCT = register(
    Operation(
        "measure_product",
        pair,
        operands={
            "first": Operand("... first_dim", operands.KETS),
            "second": Operand("... second_dim", operands.KETS, like="first"),
            "vectors": Operand("operators first_dim*second_dim", operands.KETS, like="first"),
        },
        results=operands.PROBABILITIES,
        kept={
            "norms": Buffer("... 2", torch.float32),
            "amplitudes": Buffer("... operators", operands.like_first, for_backward=True),
        },
        work=work,
    )
)
