"""The pooling primitive: each set is Σ c · values[pick] over its tokens.

Its adjoint is the same kernel: each row of the values is a set, of the tokens that picked it, sorted so that the order
of every sum is fixed. Any pick or offset is safe to read, since the checks of those do not wait for the device.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.keywords import launch_by_name
from qlayers.kernels.common.launch import Options, cdiv, fitted, floats, kernel, row_tile
from qlayers.kernels.common.tiles import load, program, store
from qlayers.kernels.kets.embedding_bwd import empty_keys, sort_by_row
from qlayers.kernels.kets.mixture_weights import coefficient, coefficients, extent, row_and_norm, totals
from qlayers.kernels.pool.max_gradient import NO_MAXIMUM, Winners, received

LANES = tl.constexpr(16)  # rows of a tile, which hold different short sets or the tokens of one long set
_IN_STEP = tl.constexpr(8)  # the most tokens of a short set
# The same sum must give the same bits wherever it lies in a tile, or ties under a maximum would be lost.
OPTIONS = Options(enable_fp_fusion=False, maxnreg=184)  # left to choose, the assembler spills


class Sets(NamedTuple):
    number: int
    tokens: int  # of each set, or with offsets of all
    offsets: Tensor | None = None
    over: Tensor | None = None  # which positions count, of sets [batch, positions, windows]
    positions: int = 1
    windows: int = 1


def columns_of_a_tile(features: int) -> int:
    return fitted(features, 64 if features % 16 else 128)  # narrow loads need an address each


@triton.jit
def walk(
    values: tl.tensor,
    sizes: tl.tensor,
    picks: tl.tensor,
    weights: tl.tensor,
    out_coefficients: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    WEIGHTING: tl.constexpr,
    BLOCK: tl.constexpr,
    stride: tl.tensor = 1,
    order: tl.tensor = None,
    wins: tl.tensor = None,
    ties: tl.tensor = None,
    positions: tl.tensor = 1,
    windows: tl.tensor = 1,
) -> tl.tensor:
    """Each lane sums every `stride`th token from its first to its end. The first columns store the coefficients."""
    sums = tl.full((LANES, BLOCK), 0, tl.float32)
    for done in range(0, tl.max(end - first), stride):
        token, inside = first + done, first + done < end
        if order is not None:
            token = tl.load(order + token, inside, 0)
        row, norm = row_and_norm(sizes, picks, rows, token, inside)
        share = coefficient(norm, weights, token, top, total, WEIGHTING)
        if out_coefficients is not None:
            tl.store(out_coefficients + token, share, tl.where(start == 0, token, end) < end)
        sums += share[:, None] * received(
            values, wins, ties, row, norm != 0, start, positions, windows, features, BLOCK
        )
    return sums


@triton.jit
def at_most_one(pooled: tl.tensor, BOUNDED: tl.constexpr) -> tl.tensor:
    return tl.where(pooled > 1, 1.0, pooled) if BOUNDED else pooled


@kernel
def pool_fwd_kernel(
    values: tl.tensor,
    wins: tl.tensor,
    ties: tl.tensor,
    sizes: tl.tensor,
    picks: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    out_coefficients: tl.tensor,
    out: tl.tensor,
    sets: tl.int64,
    groups: tl.int64,
    tokens: tl.int64,
    rows: tl.int64,
    positions: tl.int64,
    windows: tl.int64,
    features: tl.tensor,
    WEIGHTING: tl.constexpr,
    BOUNDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes every `groups`th set. That spreads out frequent words, which tend to have neighbouring ids.

    It sums its short sets side by side, one in each lane, and then its long sets one by one, with all the lanes.
    """
    blocks, lane = tl.cdiv(features, BLOCK), tl.arange(0, LANES).to(tl.int64)
    group, start = program() // blocks, tl.program_id(0) % blocks * BLOCK
    if wins is None:
        positions, windows = 1, 1  # spares each token its divisions
    index = group + lane * groups
    first, end = extent(offsets, index, index < sets, sets, tokens)
    short = (index < sets) & (end - first <= _IN_STEP)
    last = tl.where(short, end, first)
    if tl.max(short.to(tl.int32)) != 0:
        top, total, _ = totals(sizes, picks, rows, weights, None, first, last, WEIGHTING, _IN_STEP)
        sums = walk(
            values,
            sizes,
            picks,
            weights,
            out_coefficients,
            first,
            last,
            top,
            total,
            start,
            rows,
            features,
            WEIGHTING,
            BLOCK,
            order=order,
            wins=wins,
            ties=ties,
            positions=positions,
            windows=windows,
        )
        store(out, index, short, start, features, at_most_one(sums, BOUNDED))
    waiting = tl.sum(tl.where(end > last, 1 << tl.arange(0, LANES), 0))
    for turn in range(tl.where(waiting == 0, 0, LANES)):
        if (waiting >> turn) & 1:
            one = group + turn * groups + tl.arange(0, 1)
            begin, stop = extent(offsets, one, one < sets, sets, tokens)
            peak, whole, _mean = totals(sizes, picks, rows, weights, None, begin, stop, WEIGHTING, 256)
            parts = walk(
                values,
                sizes,
                picks,
                weights,
                out_coefficients,
                begin + lane,
                stop,
                peak,
                whole,
                start,
                rows,
                features,
                WEIGHTING,
                BLOCK,
                stride=LANES,
                order=order,
                wins=wins,
                ties=ties,
                positions=positions,
                windows=windows,
            )
            store(out, one, one < sets, start, features, at_most_one(tl.sum(parts, 0)[None, :], BOUNDED))


@triton.jit
def owners_of(offsets: tl.tensor, token: tl.tensor, sets: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The set of each token: by bisection, the last that starts no later, or −1."""
    if offsets is None:
        low = token // tokens
    else:
        low, high = tl.full(token.shape, -1, tl.int64), sets + tl.full(token.shape, 0, tl.int64)
        left = sets
        while left > 0:
            middle = tl.maximum((low + high) >> 1, 0)
            starts = tl.load(offsets + middle) <= token
            low, high, left = tl.where(starts, middle, low), tl.where(starts, high, middle), left >> 1
    return low


@kernel
def pool_bwd_prologue_kernel(
    values: tl.tensor,
    sizes: tl.tensor,
    picks: tl.tensor,
    offsets: tl.tensor,
    over: tl.tensor,
    upstream: tl.tensor,
    wins: tl.tensor,
    ties: tl.tensor,
    keys: tl.tensor,
    owners: tl.tensor,
    norms: tl.tensor,
    dots: tl.tensor,
    count: tl.int64,
    sets: tl.int64,
    tokens: tl.int64,
    rows: tl.int64,
    positions: tl.int64,
    windows: tl.int64,
    features: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For each token: its row as a key to sort by, its set, its norm, and the gradient of its coefficient."""
    token = program() * ROWS + tl.arange(0, ROWS)
    inside = token < count
    owner = owners_of(offsets, token, sets, tokens)
    live = inside & (owner >= 0)
    if over is not None:
        live = live & (tl.load(over + owner // windows, live, 0) != 0)
    row, norm = row_and_norm(sizes, picks, rows, token, live)
    if keys is not None:
        tl.store(keys + token, tl.where(norm == 0, -1, row), inside)
        tl.store(owners + token, owner, inside)
    if norms is not None:
        tl.store(norms + token, norm, inside)
    if dots is not None:
        products = tl.full((ROWS, BLOCK), 0, tl.float32)
        for start in range(0, features, BLOCK):
            pull = received(upstream, wins, ties, owner, norm != 0, start, positions, windows, features, BLOCK)
            products += pull * load(values, row, norm != 0, start, features, BLOCK)
        tl.store(dots + token, tl.sum(products, 1), inside)


def _sum(
    out: Tensor,
    sets: Sets,
    rows: int,
    features: int,
    weighting: str = "given",
    bounded: bool = False,
    **tensors: Tensor | None,
) -> None:
    typical = sets.tokens if sets.offsets is None else sets.tokens // sets.number
    groups, block = cdiv(sets.number, LANES.value if typical <= _IN_STEP.value else 1), columns_of_a_tile(features)
    launch_by_name(
        pool_fwd_kernel,
        groups * cdiv(features, block),
        OPTIONS,
        **tensors,
        offsets=sets.offsets,
        out=out,
        sets=sets.number,
        groups=groups,
        tokens=sets.tokens,
        rows=rows,
        positions=sets.positions,
        windows=sets.windows,
        features=features,
        WEIGHTING=weighting,
        BOUNDED=bounded,
        BLOCK=block,
    )


def pool(call: Call, sets: Sets) -> None:
    """Fill the result. If the call keeps `norms`, they get the coefficients."""
    tokens = dict(sizes=call.sizes, picks=call.picks, weights=call.weights, out_coefficients=call.norms)
    _sum(call.result, sets, call.rows, call.features, call.weighting, call.bounded, values=call.values, **tokens)


def pool_backward(call: Call, sets: Sets, winners: Winners = NO_MAXIMUM) -> None:
    values, count, rows, features, weighting = call.values, call.picks.numel(), call.rows, call.features, call.weighting
    to_sizes = call.sizes_gradient is not None and weighting == "norm"
    if call.sizes_gradient is not None and not to_sizes:
        call.sizes_gradient.zero_()
    keys = owners = norms = None
    if call.values_gradient is not None or to_sizes:
        keys, owners = empty_keys(values, count, rows), values.new_empty(count, dtype=torch.int64)
    adjoint = dots = floats(values, count) if to_sizes else call.weights_gradient
    if adjoint is not None and weighting != "given":
        norms, dots = floats(values, count), floats(values, count)
    tile_rows, block, options = (512, 1, Options()) if dots is None else row_tile(min(features, 256))
    launch_by_name(
        pool_bwd_prologue_kernel,
        cdiv(count, tile_rows),
        options,
        values=values,
        sizes=call.sizes,
        picks=call.picks,
        offsets=sets.offsets,
        over=sets.over,
        upstream=call.result_gradient,
        wins=winners.wins,
        ties=winners.ties,
        keys=keys,
        owners=owners,
        norms=norms,
        dots=dots,
        count=count,
        sets=sets.number,
        tokens=sets.tokens,
        rows=rows,
        positions=sets.positions,
        windows=sets.windows,
        features=features,
        ROWS=tile_rows,
        BLOCK=block,
    )
    if norms is not None and adjoint is not None:
        coefficients(norms, call.weights, adjoint, sets.number, sets.tokens, weighting, dots, sets.offsets)
    if keys is None:
        return
    _, order, bounds = sort_by_row(keys, rows)
    by_row = sets._replace(number=rows, tokens=count, offsets=bounds)
    if call.values_gradient is not None:
        source = dict(values=call.result_gradient, wins=winners.wins, ties=winners.ties)
        _sum(
            call.values_gradient, by_row, sets.number, features, **source, picks=owners, weights=call.norms, order=order
        )
    if to_sizes:
        _sum(call.sizes_gradient, by_row, count, 1, values=adjoint, order=order)
