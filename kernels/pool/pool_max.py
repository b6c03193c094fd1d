"""The maximum of pooled sets over their positions. They exist only as tiles on the chip."""

import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import cdiv, kernel, launch
from qlayers.kernels.common.tiles import program, store
from qlayers.kernels.kets.mixture_weights import extent, totals
from qlayers.kernels.pool.max_gradient import Winners
from qlayers.kernels.pool.pool import LANES, OPTIONS, Sets, at_most_one, columns_of_a_tile, walk


@kernel
def pool_max_fwd_kernel(
    values: tl.tensor,
    sizes: tl.tensor,
    picks: tl.tensor,
    weights: tl.tensor,
    over: tl.tensor,
    out_coefficients: tl.tensor,
    out: tl.tensor,
    wins: tl.tensor,
    ties: tl.tensor,
    positions: tl.int64,
    windows: tl.int64,
    tokens: tl.int64,
    rows: tl.int64,
    features: tl.tensor,
    WEIGHTING: tl.constexpr,
    BOUNDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A second round marks the winners. It runs the very code of the first, and so finds the same bits."""
    blocks, lane = tl.cdiv(features, BLOCK), tl.arange(0, LANES).to(tl.int64)
    group, start = program() // blocks, tl.program_id(0) % blocks * BLOCK
    peak = tl.full((1, BLOCK), -float("inf"), tl.float32)
    broken = tl.full((1, BLOCK), 0, tl.int32)
    hits = tl.full((1, BLOCK), 0, tl.int32)
    counted = tl.full((LANES,), 0, tl.int32)
    steps = tl.cdiv(positions, LANES)
    for step in range(steps if wins is None else 2 * steps):
        position = step % steps * LANES + lane
        place = group // windows * positions + position
        index, live = place * windows + group % windows, tl.load(over + place, position < positions, 0) != 0
        first, end = extent(None, index, live, 0, tokens)
        top, total, _ = totals(sizes, picks, rows, weights, None, first, end, WEIGHTING, 8)
        pooled = walk(
            values,
            sizes,
            picks,
            weights,
            out_coefficients,
            first,
            end,
            top,
            total,
            start,
            rows,
            features,
            WEIGHTING,
            BLOCK,
        )
        pooled = tl.where(live[:, None], at_most_one(pooled, BOUNDED), -float("inf"))
        if step < steps:
            peak = tl.maximum(peak, tl.max(pooled, 0)[None, :])
            broken |= tl.max((pooled != pooled).to(tl.int32), 0)[None, :]  # a maximum would drop NaN
            counted |= live.to(tl.int32)
        elif wins is not None:
            hit = live[:, None] & tl.where(broken != 0, pooled != pooled, pooled == peak)
            store(wins, index, position < positions, start, features, hit.to(tl.int8))
            hits += tl.sum(hit.to(tl.int32), 0)[None, :]
    one = group + tl.arange(0, 1)
    if out is not None:
        peak = tl.where(broken != 0, float("nan"), tl.where(tl.max(counted) == 0, 0.0, peak))
        store(out, one, one >= 0, start, features, peak)
    if ties is not None:
        store(ties, one, one >= 0, start, features, hits)


def maximum(
    values: Tensor,
    sets: Sets,
    out: Tensor | None,
    winners: Winners,
    pooling: tuple[Tensor | None, ...] = (None, None, None),
    coefficients: Tensor | None = None,
    weighting: str = "given",
    bounded: bool = False,
) -> None:
    """Fill the outputs that are given. `pooling` is the sizes, picks and weights; with no picks, a token is a row."""
    rows, features = values.shape
    block = columns_of_a_tile(features)
    sizes = sets.positions, sets.windows, sets.tokens, rows, features, weighting, bounded, block
    programs = sets.number // sets.positions * cdiv(features, block)
    launch(pool_max_fwd_kernel, programs, OPTIONS, values, *pooling, sets.over, coefficients, out, *winners, *sizes)
