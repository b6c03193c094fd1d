"""The log-probability of each outcome of a sequence given those before it, and the last state, packed as Re + Im.

Contrary evidence amplifies the smallest populations, which a dense matrix holds only as well as its entries. So the
state and its gradient are carried in double precision, which is as good as a root of the state in single precision.
Each step adds a margin to the diagonal that outweighs its rounding, or a population could turn negative and then grow.
The margin and the floor of a probability follow the terms that were summed, so small ones that are exact stay so.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.linalg.convert_hermitian import pack, unpack
from qlayers.ops.sequence.channel_scan import START, fading, step
from qlayers.runtime.loops import fold
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, register
from qlayers.runtime.tensors import certain, parts, squared_modulus, trace_of


def _advance(state: Tensor, symbol: Tensor, wide: Tensor, squares: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """The probability that it returns is zero for an impossible outcome."""
    operators, squares = [
        x.index_select(0, symbol.reshape(-1)).view(*symbol.shape, *x.shape[1:]) for x in (wide, squares)
    ]
    margin, rounding, tiny = limits.unbind()
    after = step(state, operators)
    reach = (squares * state.detach().diagonal(0, -2, -1).real.abs().unsqueeze(-2)).sum(-1)  # if nothing cancelled
    after = after + (margin * (reach + after.detach().diagonal(0, -2, -1).real)).diag_embed()
    chance, size = trace_of(after), reach.sum(-1)
    # What the operators' own rounding can leave, and only where nearly all has cancelled.
    floor = torch.minimum(64 * rounding * rounding * squares.sum((-2, -1)), rounding * size)
    impossible = chance < floor + 8 * margin * size + tiny
    divisor = torch.where(impossible, 1, chance)  # the gradient of a reciprocal would overflow long before it
    scaled = torch.where(impossible[..., None, None, None], 0, parts(after) / divisor[..., None, None, None])
    return torch.view_as_complex(scaled.contiguous()), torch.where(impossible, 0, chance)


def _advance_or_stay(state: Tensor, symbol: Tensor, counts: Tensor, *shared: Tensor) -> tuple[Tensor, Tensor]:
    after, chance = _advance(state, torch.where(counts, symbol, 0), *shared)
    return torch.where(counts[..., None, None], after, state), torch.where(counts, chance, 1)


def observe(kraus: Tensor, start: Tensor, outcomes: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The state is carried in the precision of `start`, and the results have that of `kraus`."""
    dtype = parts(kraus).dtype
    if certain(outcomes.shape[-1] == 0):
        return start.flatten(-2)[..., :0].to(dtype), start.to(dtype, copy=True)
    sequences = [x.movedim(-1, 0) for x in (outcomes, mask) if x is not None]
    advance = _advance if mask is None else _advance_or_stay
    wide = torch.view_as_complex(parts(kraus).transpose(1, 2).to(start.dtype).contiguous())
    margin, given = 2 * torch.finfo(start.dtype).eps * (kraus.shape[-1] + kraus.shape[-3]), torch.finfo(dtype)
    limits = torch.stack([start.new_full((), x) for x in (margin, given.eps, given.tiny)])
    last, chances = fold(advance, unpack(start), sequences, [wide, squared_modulus(wide.detach()).sum(2), limits])
    chances = chances.movedim(0, -1).contiguous()
    found = torch.where(chances == 0, -torch.inf, torch.where(chances == 0, 1, chances).log())
    return found.to(dtype), pack(last).to(dtype)


def _symbols(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randint(sizes.get("symbols", 1), tuple(shape), generator=generator)


def _operators(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return fading(shape, dtype, sizes, generator) / 2  # near a probability of one, its logarithm has no size


HMM_FILTER = register(
    Operation(
        "hmm_filter",
        observe,
        operands={
            "kraus": Operand("symbols branches dim dim", operands.COMPLEX, draw=_operators),
            "start": START._replace(dtypes=(torch.float64,)),
            "outcomes": Operand("... tokens", (torch.int64,), draw=_symbols),
            "mask": operands.mask("... tokens"),
        },
        results={"result": Buffer("... tokens", torch.float32), "last": Buffer("... dim dim", torch.float32)},
        kept={
            "states": Buffer("... tokens dim dim", torch.float64, for_backward=True),
            "inverses": Buffer("... tokens", torch.float64, for_backward=True),
        },
        follows_precision=False,
    )
)
