"""The gradient that reaches each position under a maximum, which is never stored."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.tiles import load


class Winners(NamedTuple):
    wins: Tensor | None = None  # int8 [batch, positions, windows, features]
    ties: Tensor | None = None  # int32 [batch, windows, features]: how many positions win


NO_MAXIMUM = Winners()


@triton.jit
def received(
    upstream: tl.tensor,
    wins: tl.tensor,
    ties: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    positions: tl.tensor,
    windows: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A tile of rows `[batch, positions, windows]` of `upstream`, `[batch, windows]`. Its winners share it."""
    group = row // (positions * windows) * windows + row % windows
    tile = load(upstream, group, live, start, width, BLOCK)
    if wins is not None:
        shares = tile / load(ties, group, live, start, width, BLOCK)
        tile = tl.where(load(wins, row, live, start, width, BLOCK) != 0, shares, 0.0)
    return tile
