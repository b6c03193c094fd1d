"""The log-probability of each outcome of a sequence given those before it, and the last state, packed as Re + Im."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.pack import pack
from qlayers.ops.scan import START, fading, step
from qlayers.ops.unpack import unpack
from qlayers.runtime.library import register
from qlayers.runtime.loops import fold
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes
from qlayers.runtime.tensors import certain, parts, trace_of


def _advance(state: Tensor, symbol: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    after = step(state, wide.index_select(0, symbol.reshape(-1)).view(*symbol.shape, *wide.shape[1:]))
    chance = trace_of(after)
    divisor = chance[..., None, None, None]  # the gradient of a reciprocal would overflow long before it
    impossible = divisor < torch.finfo(chance.dtype).tiny
    scaled = torch.where(impossible, 0, parts(after) / torch.where(impossible, 1, divisor))
    return torch.view_as_complex(scaled.contiguous()), chance


def _advance_or_stay(state: Tensor, symbol: Tensor, counts: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    after, chance = _advance(state, torch.where(counts, symbol, 0), wide)
    return torch.where(counts[..., None, None], after, state), torch.where(counts, chance, 1)


def observe(start: Tensor, kraus: Tensor, outcomes: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if certain(outcomes.shape[-1] == 0):
        return start.flatten(-2)[..., :0], start.clone()
    sequences = [x.movedim(-1, 0) for x in (outcomes, mask) if x is not None]
    advance = _advance if mask is None else _advance_or_stay
    last, chances = fold(advance, unpack(start), sequences, [kraus.transpose(1, 2).contiguous()])
    chances = chances.movedim(0, -1).contiguous()
    impossible = chances < torch.finfo(chances.dtype).tiny
    return torch.where(impossible, -torch.inf, torch.where(impossible, 1, chances).log()), pack(last)


def _symbols(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randint(sizes.get("symbols", 1), tuple(shape), generator=generator)


def _operators(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return fading(shape, dtype, sizes, generator) / 2  # near a probability of one, its logarithm has no size


OBSERVE = register(
    Operation(
        "observe",
        observe,
        operands={
            "start": START,
            "kraus": Operand("symbols branches dim dim", operands.COMPLEX, draw=_operators),
            "outcomes": Operand("... tokens", (torch.int64,), draw=_symbols),
            "mask": operands.mask("... tokens"),
        },
        results={"result": Buffer("... tokens", torch.float32), "last": Buffer("... dim dim", torch.float32)},
        kept={
            "states": Buffer("... tokens dim dim", torch.float32, for_backward=True),
            "inverses": Buffer("... tokens", torch.float32, for_backward=True),
        },
        follows_precision=False,
    )
)
