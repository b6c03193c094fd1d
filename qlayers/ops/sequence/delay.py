"""Σ_n scales[n] ⊙ values[t − n, n] at each step t: the term n of a step arrives n steps later."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operand, Operation, Work, register


def delay(values: Tensor, scales: Tensor) -> Tensor:
    """Padded rows that are read as one step shorter each start one step later."""
    length, terms = values.shape[-3:-1]
    rows = pad((values * scales).transpose(-3, -2), (0, 0, 0, terms + 1)).flatten(-3, -2)
    return rows[..., : terms * (length + terms), :].unflatten(-2, (terms, length + terms)).sum(-3)[..., :length, :]


def work(batch: int, tokens: int, terms: int, operators: int) -> Work:
    steps = batch * tokens
    return Work(0, steps * (terms + 1) * operators, 0, steps * terms)


DELAY = register(
    Operation(
        "delay",
        delay,
        operands={
            "values": Operand("... tokens terms operators", (torch.float32,), draw=operands.positive),
            "scales": Operand("terms operators", (torch.float32,), draw=operands.positive),
        },
        results={"result": Buffer("... tokens operators", torch.float32)},
        work=work,
        follows_precision=False,
    )
)
