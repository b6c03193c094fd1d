"""The largest probability over the tokens that count, each of which is first, first ⊗ second, or that times a gate.

No token's probabilities are stored, and the backward pass reads only the tokens that win.
"""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import confined, maximum, squared_overlaps, under_mask, unit, well_scaled
from qlayers.ops.measure import measure_kets
from qlayers.runtime.record import Buffer, Operand, Operation, Work, register
from qlayers.runtime.tensors import kron


def peak(first: Tensor, second: Tensor | None, gate: Tensor | None, mask: Tensor, vectors: Tensor) -> Tensor:
    kets = unit(under_mask(first, mask))
    if second is not None:
        kets = kron(kets, unit(under_mask(second, mask)))
    if gate is None:
        return confined(maximum(squared_overlaps(kets, unit(vectors)), mask))
    kets, squares, _ = well_scaled(kets * unit(gate.flatten()))
    return confined(maximum(squared_overlaps(kets, unit(vectors)) / squares.unsqueeze(-1), mask))


def work(batch: int, tokens: int, dim: int, second_dim: int, operators: int, real: bool) -> Work:
    """One product of the three that measuring every token takes, and then the winners one by one."""
    whole = measure_kets.work(batch, tokens, dim * second_dim, operators, real)
    winners = batch * operators * dim * second_dim * (0.5 if real else 1)
    return Work(whole.multiply_adds / 3, whole.entries, whole.shared_entries + winners, whole.rows)


MEASURE_MAX = register(
    Operation(
        "measure_max",
        peak,
        operands={
            "first": Operand("... tokens dim", operands.KETS),
            "second": Operand("... tokens second_dim", operands.KETS, optional=True, like="first"),
            "gate": Operand("dim second_dim", operands.KETS, optional=True, like="second"),
            "mask": operands.mask("... tokens", optional=False),
            "vectors": Operand("operators dim*second_dim", operands.KETS, like="first"),
        },
        results=operands.PROBABILITIES,
        kept={
            "reaches": Buffer("... tokens operators", torch.int8, for_backward=True),
            "leaders": Buffer("... operators", torch.int32, for_backward=True),
        },
        work=work,
    )
)
