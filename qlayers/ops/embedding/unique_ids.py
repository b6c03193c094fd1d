"""The distinct ids, in any order and followed by −1, each token's place among them, and their number.

A token that is masked, or whose id is `padding` or negative, gets the place −1. No size depends on a value, so no GPU
is waited for.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers import _torch
from qlayers.ops import operands
from qlayers.ops.embedding.embedding import EMBEDDING, without_padding
from qlayers.runtime.programs import planned
from qlayers.runtime.record import Buffer, Operand, Operation, register
from qlayers.runtime.stages import Slot, emit


def formula(ids: Tensor, mask: Tensor | None, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    mask = without_padding(ids, mask, padding)
    keys, order = (ids if mask is None else torch.where(mask, ids, -1)).clamp_min(-1).sort(descending=True)
    new = (keys != pad(keys, (1, 0), value=-1)[:-1]) & (keys >= 0)
    ranks = torch.where(keys >= 0, new.cumsum(0) - 1, -1)
    rows = pad(torch.full_like(keys, -1), (1, 0)).scatter(0, torch.where(new, ranks + 1, 0), keys)[1:]
    return rows, torch.zeros_like(keys).scatter(0, order, ranks), new.sum()


UNIQUE_IDS = register(
    Operation(
        "unique_ids",
        formula,
        operands={
            "ids": Operand(
                "tokens", (torch.int64,), draw=lambda shape, _, __, rng: torch.randint(9, shape, generator=rng)
            ),
            "mask": operands.mask("tokens"),
        },
        options={"padding": EMBEDDING.options["padding"]},
        results={
            "rows": Buffer("tokens", torch.int64),
            "places": Buffer("tokens", torch.int64),
            "count": Buffer("", torch.int64),
        },
        follows_precision=False,
        invariant=lambda rows, places, count: torch.where(places < 0, -1.0, rows[places]) + count,
    )
)


def _of_any_shape(ids: Slot, mask: Slot | None, padding: int) -> tuple[Slot, Slot, Slot]:
    rows, places, count = emit(UNIQUE_IDS, ids.flatten(), mask and mask.flatten(), padding)
    return rows, places.reshape(*ids.shape), count


_find = planned(_of_any_shape)


def distinct(ids: Tensor, mask: Tensor | None, padding: int, limit: int) -> tuple[Tensor, Tensor, bool]:
    """The distinct ones of ids `[...]` below a limit, each token's place `[...]`, and whether −1 may follow them."""
    rows, places, count = _find(ids, mask, padding)
    exact = rows.is_cpu and type(rows) is Tensor and not _torch.is_watched()
    return rows.narrow(0, 0, int(count) if exact else min(rows.shape[0], limit)), places, not exact
