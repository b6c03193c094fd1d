"""Attention. The backward pass runs once for the queries and once for the keys, so no sum is shared by programs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.keywords import launch_by_name
from qlayers.kernels.common.launch import Options, cdiv, fitted, floats, kernel, launch, limits, splits
from qlayers.kernels.common.numerics import reciprocal
from qlayers.kernels.common.tiles import only_if, program
from qlayers.kernels.kets.normalize_fwd import measure_norms
from qlayers.kernels.sequence.attention import (
    accumulate,
    finish,
    keys_at,
    keys_end,
    numbers,
    products,
    put,
    read,
    scores_of,
)

_OURS = tl.constexpr(64)  # rows of the side whose gradient or result a program fills
# A product that is fused into a sum across threads leaves them different last bits, and any of them may be written.
_OPTIONS = Options(enable_fp_fusion=False, maxnreg=255)
# From release 3.9 on, the backward kernel spills if it holds a whole row of 32 complex numbers.
_WIDE_TILES_FIT = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
_LEAST = tl.constexpr(-3.4028234663852886e38)  # a bias may be this low and still count


class Tile(NamedTuple):
    """The constants of both kernels."""

    causal: bool
    pairs: bool  # whether the rows are complex, and their products too
    split: bool  # whether a product takes three of float16
    huge: bool  # whether offsets within a tile pass 32 bits
    block: int  # columns of the queries and keys
    wide: bool  # whether those have more columns than that
    features: int  # columns of the values
    wide_values: bool
    theirs: int  # rows of the other side that are read in one step


@kernel
def attention_fwd_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    query_norms: tl.tensor,
    key_norms: tl.tensor,
    peaks: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    positions: tl.int64,
    tokens: tl.int64,
    width: tl.tensor,
    features: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if TILE.huge:
        width, features = tl.cast(width, tl.int64), tl.cast(features, tl.int64)
    blocks = tl.cdiv(positions, _OURS)
    state, top = program() // blocks, (blocks - 1 - program() % blocks) * _OURS  # under causality the last take longest
    row, inside = state * positions + top, tl.arange(0, _OURS) < positions - top
    scale, held = tl.load(scales + state), read(query, query_norms, row, inside, 0, width, TILE.block)
    peak, mass = tl.full((_OURS,), _LEAST, tl.float32), tl.full((_OURS,), 0, tl.float32)
    total = tl.full((_OURS, TILE.features), 0, tl.float32)
    end = keys_end(bias, mask, state * tokens, tl.minimum(tokens, top + _OURS) if TILE.causal else tokens)
    for left in range(0, end, TILE.theirs):
        token = state * tokens + left
        live, added = keys_at(bias, mask, token, tl.arange(0, TILE.theirs) < end - left)
        real, imaginary, _kets = products(
            held, query, query_norms, row, inside, key, key_norms, token, live, width, TILE.pairs, TILE.wide, TILE.split
        )
        seen = live[None, :]
        if TILE.causal:
            ahead = tl.minimum(top - left, TILE.theirs).to(tl.int32)
            seen = seen & (tl.arange(0, TILE.theirs)[None, :] <= ahead + tl.arange(0, _OURS)[:, None])
        scores = scores_of(real, imaginary, query_norms is not None, TILE.pairs)
        logits = tl.where(seen, scores * scale + added[None, :], -float("inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        weights, kept = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
        peak, mass = higher, mass * kept + tl.sum(weights, 1)
        values = read(value, None, token, live, 0, features, TILE.features)
        total = accumulate(
            total,
            out,
            row,
            inside,
            kept[:, None],
            left == 0,
            weights,
            None,
            values,
            value,
            None,
            token,
            live,
            features,
            True,
            TILE.wide_values,
            TILE.split,
        )
    share = reciprocal(mass)
    put(peaks, row, inside, peak)
    put(shares, row, inside, share)
    finish(
        total, out, row, inside, only_if(inside, end > 0), share[:, None], None, None, None, features, TILE.wide_values
    )


@kernel
def attention_bwd_kernel(
    ours: tl.tensor,
    theirs: tl.tensor,
    our_rest: tl.tensor,
    their_rest: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    our_norms: tl.tensor,
    their_norms: tl.tensor,
    peaks: tl.tensor,
    shares: tl.tensor,
    result: tl.tensor,
    means: tl.tensor,
    out: tl.tensor,
    of_values: tl.tensor,
    of_rows: tl.tensor,
    our_count: tl.int64,
    their_count: tl.int64,
    width: tl.tensor,
    features: tl.tensor,
    KEYS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The gradient of one side, "ours", which is the queries or with `KEYS` the keys. "Theirs" is the other side.

    The "rest" of the queries is the result's gradient, and that of the keys is the values. The launch for the queries
    comes first and fills `means` with the mean gradient of each query's weights. `of_rows` gets each query's share of
    the scale's gradient, or the gradient of each key's bias.
    """
    SQUARED: tl.constexpr = our_norms is not None
    if TILE.huge:
        width, features = tl.cast(width, tl.int64), tl.cast(features, tl.int64)
    blocks = tl.cdiv(our_count, _OURS)
    state, top = program() // blocks, program() % blocks * _OURS
    row, inside = state * our_count + top, tl.arange(0, _OURS) < our_count - top
    if KEYS:
        our_live = keys_at(bias, mask, row, inside)[0]
        begin, end = top if TILE.causal else top * 0, tl.where(tl.max(our_live.to(tl.int32)) > 0, their_count, 0)
    else:
        our_live, mean = inside, tl.full((_OURS,), 0, tl.float32)
        for start in range(0, features, TILE.features):
            upstream = read(our_rest, None, row, inside, start, features, TILE.features)
            mean += tl.sum(upstream * read(result, None, row, inside, start, features, TILE.features), 1)
        put(means, row, inside, mean)
        peak, share = numbers(peaks, row, inside), numbers(shares, row, inside)
        begin, end = top * 0, tl.minimum(their_count, top + _OURS) if TILE.causal else their_count
        end = keys_end(bias, mask, state * their_count, end)
    if out is None and of_values is None and of_rows is None:
        end = begin
    scale, held = tl.load(scales + state), read(ours, our_norms, row, our_live, 0, width, TILE.block)
    held_rest = read(our_rest, None, row, our_live, 0, features, TILE.features)
    total, value_total = tl.full((_OURS, TILE.block), 0, tl.float32), tl.full((_OURS, TILE.features), 0, tl.float32)
    along, row_total = tl.full((_OURS,), 0, tl.float32), tl.full((_OURS,), 0, tl.float32)
    mean_score = tl.full((_OURS,), 0, tl.float32)
    # What is read again in each round, such as the keys' biases, would spill if it were held.
    for left in tl.range(begin, end, TILE.theirs, disable_licm=True):
        other, live = state * their_count + left, tl.arange(0, TILE.theirs) < end - left
        if KEYS:
            biases, highest = keys_at(bias, mask, row, inside)[1][:, None], numbers(peaks, other, live)[None, :]
            inverse, middle = numbers(shares, other, live)[None, :], numbers(means, other, live)[None, :]
        else:
            live, their_added = keys_at(bias, mask, other, live)
            biases, highest, inverse, middle = their_added[None, :], peak[:, None], share[:, None], mean[:, None]
        real, imaginary, kets = products(
            held,
            ours,
            our_norms,
            row,
            our_live,
            theirs,
            their_norms,
            other,
            live,
            width,
            TILE.pairs,
            TILE.wide,
            TILE.split,
        )
        seen = our_live[:, None] & live[None, :]
        if TILE.causal:
            ahead = tl.maximum(tl.minimum(top - left, TILE.theirs), -_OURS).to(tl.int32)
            lead = ahead + tl.arange(0, _OURS)[:, None] - tl.arange(0, TILE.theirs)[None, :]
            seen = seen & (lead <= 0 if KEYS else lead >= 0)
        scores = scores_of(real, imaginary, SQUARED, TILE.pairs)
        # Rounding may leave a logit above the peak that the forward pass found.
        weights = tl.where(seen, tl.exp(tl.minimum(scores * scale + biases - highest, 0.0)) * inverse, 0.0)
        of_weights, _none, rest = products(
            held_rest,
            our_rest,
            None,
            row,
            our_live,
            their_rest,
            None,
            other,
            live,
            features,
            False,
            TILE.wide_values,
            TILE.split,
        )
        if of_values is not None:
            value_total = accumulate(
                value_total,
                of_values,
                row,
                inside,
                1.0,
                left == begin,
                weights,
                None,
                rest,
                their_rest,
                None,
                other,
                live,
                features,
                True,
                TILE.wide_values,
                TILE.split,
            )
        pulls = weights * (of_weights - middle)
        along += tl.sum(pulls * scores, 1)
        if of_rows is not None:
            row_total += tl.sum(pulls, 1)
            if not KEYS:
                mean_score += tl.sum(weights * scores, 1)
        if out is not None:
            total = accumulate(
                total,
                out,
                row,
                inside,
                1.0,
                left == begin,
                pulls * real if SQUARED else pulls,
                pulls * imaginary if TILE.pairs else None,
                kets,
                theirs,
                their_norms,
                other,
                live,
                width,
                False,
                TILE.wide,
                TILE.split,
            )
    our_live = only_if(our_live, end > begin)
    if out is not None:
        finish(
            total, out, row, inside, our_live, 2 * scale if SQUARED else scale, ours, our_norms, along, width, TILE.wide
        )
    if of_values is not None:
        finish(value_total, of_values, row, inside, our_live, 1.0, None, None, None, features, TILE.wide_values)
    if of_rows is not None:  # a query's pulls sum to zero but for rounding, which large scores would magnify
        put(of_rows, row, inside, row_total if KEYS else along - row_total * mean_score)


def _norms(call: Call) -> tuple[Tensor | None, Tensor | None]:
    return (call.query_norms, call.key_norms) if call.score == "overlap" else (None, None)


def _plan(call: Call, backward: bool) -> tuple[int, int, Tile]:
    """The rows' widths and the constants, with the largest tiles that the registers hold."""
    width, features = call.dim * (2 if call.query.is_complex() else 1), call.second_dim
    pairs = call.query.is_complex() and call.score == "overlap"
    aligned, hopper = (width | features) % 16 == 0, limits(call.query.device).hopper
    crowded = pairs and backward and not (hopper and _WIDE_TILES_FIT and width <= 64 and features <= 32)
    largest = 64 if aligned and not crowded else 32
    block = max(fitted(width, largest), 32 if pairs else 16)
    value_block = fitted(features, 16 if crowded and not aligned and width > block else largest)
    theirs = 32 if hopper and aligned and not (pairs and (backward or width > block)) else 16
    huge = max(width, features) * _OURS.value >= 2**31
    tiles = block, width > block, value_block, features > value_block, theirs
    return width, features, Tile(call.causal, pairs, splits(call), huge, *tiles)


def forward(call: Call) -> None:
    if call.score == "overlap":
        measure_norms(call.query, None, None, call.query_norms, call.batch * call.positions, 0, call.dim)
        measure_norms(call.key, None, call.mask, call.key_norms, call.batch * call.tokens, 0, call.dim)
    operands = call.query, call.key, call.value, call.scale, call.bias, call.mask
    tensors = *operands, *_norms(call), call.peaks, call.shares, call.result
    programs = call.batch * cdiv(call.positions, _OURS.value)
    launch(attention_fwd_kernel, programs, _OPTIONS, *tensors, call.positions, call.tokens, *_plan(call, False))


def backward(call: Call) -> None:
    width, features, tile = _plan(call, True)
    means = floats(call.value, call.batch, call.positions)
    of_scale = None if call.scale_gradient is None else torch.empty_like(means)
    query_norms, key_norms = _norms(call)
    queries = call.query, call.result_gradient, query_norms, call.positions
    keys = call.key, call.value, key_norms, call.tokens

    def pull(of_keys: bool, out: Tensor | None, of_values: Tensor | None, of_rows: Tensor | None) -> None:
        ours, our_rest, our_norms, our_count = keys if of_keys else queries
        theirs, their_rest, their_norms, their_count = queries if of_keys else keys
        launch_by_name(
            attention_bwd_kernel,
            call.batch * cdiv(our_count, _OURS.value),
            _OPTIONS,
            ours=ours,
            theirs=theirs,
            our_rest=our_rest,
            their_rest=their_rest,
            scales=call.scale,
            bias=call.bias,
            mask=call.mask,
            our_norms=our_norms,
            their_norms=their_norms,
            peaks=call.peaks,
            shares=call.shares,
            result=call.result,
            means=means,
            out=out,
            of_values=of_values,
            of_rows=of_rows,
            our_count=our_count,
            their_count=their_count,
            width=width,
            features=features,
            KEYS=of_keys,
            TILE=tile,
        )

    pull(False, call.query_gradient, None, of_scale)
    if of_scale is not None:
        torch.sum(of_scale, 1, out=call.scale_gradient.view(-1))
    gradients = call.key_gradient, call.value_gradient, call.bias_gradient
    if any([gradient is not None for gradient in gradients]):
        pull(True, *gradients)
