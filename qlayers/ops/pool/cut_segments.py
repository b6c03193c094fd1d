"""Lay the picks of flat tokens out in `pieces` rows of `length`, padded with −1. Each set starts a new row.

It also gives the first row of each set, and the set of each row. Rows past the last set's belong to it, and are empty.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.ops import operands
from qlayers.ops.pool.pool_segments import POOL_SEGMENTS, owners
from qlayers.runtime.record import Buffer, Operation, register
from qlayers.runtime.sizes import at_least_one


def cut_segments(picks: Tensor, offsets: Tensor, pieces: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    count = picks.shape[0]
    ends = torch.cat([offsets, offsets.new_full((1,), count)])[1:]
    rows = ((ends - offsets + length - 1) // at_least_one(length)).clamp_min(1)
    firsts = rows.cumsum(0) - rows
    owner = owners(firsts, pieces)
    starts = offsets[owner] + (torch.arange(pieces, device=picks.device) - firsts[owner]) * length
    tokens = starts.unsqueeze(-1) + torch.arange(length, device=picks.device)
    return pad(picks, (0, 1), value=-1)[torch.where(tokens < ends[owner].unsqueeze(-1), tokens, count)], firsts, owner


CUT_SEGMENTS = register(
    Operation(
        "cut_segments",
        cut_segments,
        operands={"picks": operands.picks("tokens"), "offsets": POOL_SEGMENTS.operands["offsets"]},
        options={"pieces": (12,), "length": (4,)},
        results={
            "result": Buffer("pieces length", torch.int64),
            "firsts": Buffer("batch", torch.int64),
            "owners": Buffer("pieces", torch.int64),
        },
        follows_precision=False,
        invariant=lambda *results: torch.cat([x.flatten() for x in results]).float(),
    )
)
