"""The log-probability of each outcome of a sequence given those before it, and the last state, packed as Re + Im.

Contrary evidence amplifies the smallest populations, which a dense matrix holds only as well as its entries. So the
state and its gradient are carried in double precision, which is as good as a root of the state in single precision.
Each step adds a margin to the diagonal that outweighs its rounding, or a population could turn negative and then grow.
The margin and the floor of a probability follow the terms that were summed, so small ones that are exact stay so.

The last state stays in double precision, so a stream that goes on from it gives the same numbers as if it were whole.
Real operators act on real states. Only the symmetric part of `start` is then read.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.sequence import channel_scan
from qlayers.ops.sequence.channel_scan import START, fading, repacked, step, unpacked
from qlayers.runtime.loops import fold
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, Work, register
from qlayers.runtime.tensors import certain, hermitian_part, parts, squared_modulus, trace_of


def of_symbol(symbol: Tensor, *tables: Tensor) -> list[Tensor]:
    return [x.index_select(0, symbol.reshape(-1)).view(*symbol.shape, *x.shape[1:]) for x in tables]


def limits_of(kraus: Tensor, dtype: torch.dtype, branches: int) -> Tensor:
    """The margin of a step in the state's dtype, and the rounding and the smallest number of the operators' dtype."""
    margin, given = 2 * torch.finfo(dtype).eps * (kraus.shape[-1] + branches), torch.finfo(kraus.dtype)
    return torch.stack([torch.full((), x, dtype=dtype, device=kraus.device) for x in (margin, given.eps, given.tiny)])


def is_impossible(chance: Tensor, reach: Tensor, squares: Tensor, limits: Tensor) -> Tensor:
    """`reach` is the probability if nothing cancelled, and `squares` the sum of the operators' squared entries."""
    margin, rounding, tiny = limits.unbind()
    # What the operators' own rounding can leave, and only where nearly all has cancelled.
    floor = torch.minimum(64 * rounding * rounding * squares, rounding * reach)
    return chance < floor + 8 * margin * reach + tiny


def scaled_or_zero(state: Tensor, divisor: Tensor, impossible: Tensor) -> Tensor:
    """It divides, because the gradient of a reciprocal would overflow long before the quotient does."""
    if not state.is_complex():
        return torch.where(impossible, 0, state / divisor)
    return torch.view_as_complex(scaled_or_zero(parts(state), divisor[..., None], impossible[..., None]).contiguous())


def in_precision_of(kraus: Tensor, start: Tensor) -> Tensor:
    if not kraus.is_complex():
        return kraus.to(start.dtype).contiguous()
    return torch.view_as_complex(parts(kraus).to(start.real.dtype).contiguous())


def logarithms(chances: Tensor, kraus: Tensor) -> Tensor:
    """Of probabilities `[T, ...]`, as `[..., T]` in the precision of the operators."""
    chances = chances.movedim(0, -1).contiguous()
    return torch.where(chances == 0, -torch.inf, torch.where(chances == 0, 1, chances).log()).to(kraus.real.dtype)


def _advance(state: Tensor, symbol: Tensor, wide: Tensor, squares: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """The probability that it returns is zero for an impossible outcome."""
    operators, squares = of_symbol(symbol, wide, squares)
    after = step(state, operators)
    after = after if after.is_complex() else hermitian_part(after)
    reach = (squares * state.detach().diagonal(0, -2, -1).real.abs().unsqueeze(-2)).sum(-1)  # if nothing cancelled
    after = after + (limits[0] * (reach + after.detach().diagonal(0, -2, -1).real)).diag_embed()
    chance = trace_of(after)
    impossible = is_impossible(chance, reach.sum(-1), squares.sum((-2, -1)), limits)
    divisor = torch.where(impossible, 1, chance)[..., None, None]
    return scaled_or_zero(after, divisor, impossible[..., None, None]), torch.where(impossible, 0, chance)


def _advance_or_stay(state: Tensor, symbol: Tensor, counts: Tensor, *shared: Tensor) -> tuple[Tensor, Tensor]:
    after, chance = _advance(state, torch.where(counts, symbol, 0), *shared)
    return torch.where(counts[..., None, None], after, state), torch.where(counts, chance, 1)


def observe(kraus: Tensor, start: Tensor, outcomes: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The state is carried in the precision of `start`, and the logarithms have that of `kraus`."""
    if certain(outcomes.shape[-1] == 0):
        return start.flatten(-2)[..., :0].to(kraus.real.dtype), repacked(unpacked(start, kraus))
    sequences = [x.movedim(-1, 0) for x in (outcomes, mask) if x is not None]
    advance = _advance if mask is None else _advance_or_stay
    wide, limits = in_precision_of(kraus.transpose(1, 2), start), limits_of(kraus, start.dtype, kraus.shape[-3])
    shared = [wide, squared_modulus(wide.detach()).sum(2), limits]
    last, chances = fold(advance, unpacked(start, kraus), sequences, shared)
    return logarithms(chances, kraus), repacked(last)


def work(batch: int, symbols: int, branches: int, dim: int, tokens: int, real: bool = False) -> Work:
    """That of `channel_scan`, with a float64 counted as two float32."""
    steps = channel_scan.work(batch, tokens, dim, branches, real)
    return Work(2 * steps.multiply_adds, 2 * steps.entries, 2 * symbols * steps.shared_entries, steps.rows)


def _symbols(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randint(sizes.get("symbols", 1), tuple(shape), generator=generator)


def draw_operators(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return fading(shape, dtype, sizes, generator) / 2  # near a probability of one, its logarithm has no size


OUTCOMES = Operand("... tokens", (torch.int64,), draw=_symbols)
HMM_FILTER = register(
    Operation(
        "hmm_filter",
        observe,
        operands={
            "kraus": Operand("symbols branches dim dim", operands.KETS, draw=draw_operators),
            "start": START._replace(dtypes=(torch.float64,)),
            "outcomes": OUTCOMES,
            "mask": operands.mask("... tokens"),
        },
        results={"result": Buffer("... tokens", torch.float32), "last": Buffer("... dim dim", torch.float64)},
        kept={
            "states": Buffer("... tokens dim dim", torch.float64, for_backward=True),
            "inverses": Buffer("... tokens", torch.float64, for_backward=True),
        },
        work=work,
        follows_precision=False,
    )
)
