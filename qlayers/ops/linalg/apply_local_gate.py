"""A small matrix that acts on two subsystems of kets, in one pass over them.

`tokens`, `positions` and `inner` count the values of what lies before, between and after the two.
"""

from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operand, Operation, Work, register
from qlayers.runtime.tensors import contract

_KETS = "batch tokens first_dim positions second_dim inner"


def formula(state: Tensor, gate: Tensor) -> Tensor:
    first, second = state.shape[2], state.shape[4]
    return contract("nijkl,nakblc->naibjc", gate.reshape(gate.shape[0], first, second, first, second), state)


def work(batch: int, tokens: int, first_dim: int, positions: int, second_dim: int, inner: int, real: bool) -> Work:
    parts, side = 1 if real else 2, first_dim * second_dim
    entries = batch * tokens * positions * inner * side
    return Work(parts * parts * entries * side, parts * entries, batch * side * side, batch)


APPLY_LOCAL_GATE = register(
    Operation(
        "apply_local_gate",
        formula,
        operands={
            "state": Operand(_KETS, operands.KETS),
            "gate": Operand("batch first_dim*second_dim first_dim*second_dim", operands.KETS, like="state"),
        },
        results={"result": Buffer(_KETS, operands.like_first)},
        follows_precision=False,
        work=work,
    )
)
