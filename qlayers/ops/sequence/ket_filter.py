"""`hmm_filter` for one operator to a symbol and a pure start, which stays a ket: a matrix product state.

It gives the log-probability of each outcome given those before it, and the last unit ket. The start may have any
length. The ket is carried in double precision, and an outcome is impossible by the rule of `hmm_filter`.
"""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import unit
from qlayers.ops.sequence import hmm_filter
from qlayers.ops.sequence.hmm_filter import (
    in_precision_of,
    is_impossible,
    limits_of,
    logarithms,
    of_symbol,
    scaled_or_zero,
)
from qlayers.runtime.loops import fold
from qlayers.runtime.record import Buffer, Operand, Operation, Work, register
from qlayers.runtime.tensors import certain, squared_modulus, squared_norm


def _advance(ket: Tensor, symbol: Tensor, kraus: Tensor, columns: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """`columns` are the squared norms of the operators' columns. An impossible outcome has the probability zero."""
    operator, columns = of_symbol(symbol, kraus, columns)
    after = (operator @ ket.unsqueeze(-1)).squeeze(-1)
    chance = squared_norm(after)
    impossible = is_impossible(chance, (columns * squared_modulus(ket.detach())).sum(-1), columns.sum(-1), limits)
    norm = torch.where(impossible, 1, chance).sqrt()
    return scaled_or_zero(after, norm.unsqueeze(-1), impossible.unsqueeze(-1)), torch.where(impossible, 0, chance)


def _advance_or_stay(ket: Tensor, symbol: Tensor, counts: Tensor, *shared: Tensor) -> tuple[Tensor, Tensor]:
    after, chance = _advance(ket, torch.where(counts, symbol, 0), *shared)
    return torch.where(counts.unsqueeze(-1), after, ket), torch.where(counts, chance, 1)


def ket_filter(kraus: Tensor, start: Tensor, outcomes: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The ket is carried in the precision of `start`, and the logarithms have that of `kraus`."""
    if certain(outcomes.shape[-1] == 0):
        return start.real[..., :0].to(kraus.real.dtype), unit(start).clone()
    sequences = [x.movedim(-1, 0) for x in (outcomes, mask) if x is not None]
    wide = in_precision_of(kraus, start)
    shared = [wide, squared_modulus(wide.detach()).sum(-2), limits_of(kraus, start.real.dtype, 1)]
    last, chances = fold(_advance if mask is None else _advance_or_stay, unit(start), sequences, shared)
    return logarithms(chances, kraus), last


def work(batch: int, symbols: int, dim: int, tokens: int, real: bool = False) -> Work:
    """Each step multiplies a matrix and a ket. A float64 counts as two float32."""
    steps, parts = batch * tokens, 1 if real else 2
    return Work(2 * steps * (parts * dim) ** 2, steps * parts * dim, symbols * dim * dim * parts / 2, steps)


KET_FILTER = register(
    Operation(
        "ket_filter",
        ket_filter,
        operands={
            "kraus": Operand("symbols dim dim", operands.KETS, draw=hmm_filter.draw_operators),
            "start": Operand(
                "... dim",
                (torch.complex128, torch.float64),
                narrowed={dtype: (operands.double_of(dtype),) for dtype in operands.KETS},
            ),
            "outcomes": hmm_filter.OUTCOMES,
            "mask": operands.mask("... tokens"),
        },
        results={
            "result": Buffer("... tokens", torch.float32),
            "last": Buffer("... dim", operands.double_of, for_backward=True),
        },
        kept={
            "kets": Buffer("... tokens dim", operands.double_of, for_backward=True),  # the one before each step
            "inverses": Buffer("... tokens", torch.float64, for_backward=True),  # of the norm after it, or zero
            "start_inverses": Buffer("...", torch.float64, for_backward=True),
        },
        work=work,
        follows_precision=False,
    )
)
