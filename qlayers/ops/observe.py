"""The log-probability of each outcome of a sequence given those before it, and the last state, packed as Re + Im."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.pack import pack
from qlayers.ops.scan import START, fading, step
from qlayers.ops.unpack import unpack
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes
from qlayers.runtime.tensors import trace_of


def observe(start: Tensor, kraus: Tensor, outcomes: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    state, wide, found = unpack(start), kraus.transpose(1, 2).contiguous(), []
    tiny = torch.finfo(start.dtype).tiny
    for time, symbol in enumerate((outcomes if mask is None else torch.where(mask, outcomes, 0)).unbind(-1)):
        after = step(state, wide.index_select(0, symbol.reshape(-1)).view(*symbol.shape, *wide.shape[1:]))
        found.append(trace_of(after))
        impossible = (found[-1] < tiny)[..., None, None]
        after = torch.where(impossible, 0, after * torch.where(impossible, 1, found[-1][..., None, None]).reciprocal())
        state = after if mask is None else torch.where(mask[..., time, None, None], after, state)
    chances = torch.stack(found, -1) if found else start.flatten(-2)[..., :0]
    chances = chances if mask is None else torch.where(mask, chances, 1)
    return torch.where(chances < tiny, -torch.inf, torch.where(chances < tiny, 1, chances).log()), pack(state)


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
