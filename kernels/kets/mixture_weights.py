"""The coefficient of each token in a mixture or a pool, and its adjoint. Both need sums over the whole set."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.numerics import LOWEST
from qlayers.kernels.common.tiles import locate, program

# One compiled kernel holds a tile for short sets and one for long, so that no length compiles anything.
_SHORT = tl.constexpr(96)
_SHORT_ROWS = tl.constexpr(16)


@triton.jit
def extent(offsets: tl.tensor, index: tl.tensor, live: tl.tensor, sets: tl.tensor, tokens: tl.tensor) -> Any:
    """The first token of each set, and their end. With offsets, which may be anything, `tokens` counts those of all."""
    if offsets is None:
        first = index * tokens
        end = tl.where(live, first + tokens, first)
    else:
        first = tl.minimum(tl.maximum(tl.load(offsets + index, live, 0), 0), tokens)
        end = tl.where(index + 1 < sets, tl.load(offsets + index + 1, live & (index + 1 < sets), 0), tokens)
        end = tl.where(live, tl.maximum(tl.minimum(end, tokens), first), first)
    return first, end


@triton.jit
def row_and_norm(norms: tl.tensor, picks: tl.tensor, rows: tl.tensor, token: tl.tensor, live: tl.tensor) -> Any:
    """The row that each token picks, or with no picks its own, and that row's norm: zero if none, one if unknown."""
    row, live = locate(picks, None, token, live, rows)
    return row, tl.where(live, 1.0, 0.0) if norms is None else tl.load(norms + row, live, 0.0)


@triton.jit
def _unscaled(
    norm: tl.tensor, weights: tl.tensor, token: tl.tensor, top: tl.tensor, WEIGHTING: tl.constexpr
) -> tl.tensor:
    weight = 1.0 if weights is None else tl.load(weights + token, norm != 0, 0.0)
    if WEIGHTING == "length":
        weight = weight * norm * norm
    return tl.where(norm == 0, 0.0, tl.exp(norm - top) if WEIGHTING == "norm" else weight)


@triton.jit
def _divided(x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Exactly: a token that has all the weight must get a coefficient of one, and a gradient of zero."""
    x, total = tl.broadcast(x, total)
    return tl.where(total == 0, 0.0, tl.div_rn(x, total))


@triton.jit
def coefficient(
    norm: tl.tensor, weights: tl.tensor, token: tl.tensor, top: tl.tensor, total: tl.tensor, WEIGHTING: tl.constexpr
) -> tl.tensor:
    value = _unscaled(norm, weights, token, top, WEIGHTING)
    return _divided(value, total) if WEIGHTING == "trace" or WEIGHTING == "norm" else value


@triton.jit
def totals(
    norms: tl.tensor,
    picks: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    dots: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    WEIGHTING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    """For each set: the largest norm, the sum that its weights are divided by, and their mean of the dots."""
    top = tl.full(first.shape, LOWEST, tl.float32)
    total = tl.full(first.shape, 0, tl.float32)
    mean = tl.full(first.shape, 0, tl.float32)
    tile = first[:, None] + tl.arange(0, BLOCK)[None, :]
    if WEIGHTING == "norm":
        tops = tl.full(tile.shape, LOWEST, tl.float32)
        for done in range(0, tl.max(end - first), BLOCK):  # Triton 3.6 crashes on a loop that reduces a load directly
            tops = tl.maximum(tops, row_and_norm(norms, picks, rows, tile + done, tile + done < end[:, None])[1])
        top = tl.max(tops, 1)
    if WEIGHTING == "trace" or WEIGHTING == "norm":
        for done in range(0, tl.max(end - first), BLOCK):
            norm = row_and_norm(norms, picks, rows, tile + done, tile + done < end[:, None])[1]
            unscaled = _unscaled(norm, weights, tile + done, top[:, None], WEIGHTING)
            total += tl.sum(unscaled, 1)
            if dots is not None:
                mean += tl.sum(unscaled * tl.load(dots + tile + done, norm != 0, 0.0), 1)
    return top, total, _divided(mean, total)


@triton.jit
def _sweep(
    norms: tl.tensor,
    weights: tl.tensor,
    dots: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    norms_gradient: tl.tensor,
    offsets: tl.tensor,
    first_set: tl.tensor,
    last_set: tl.tensor,
    sets: tl.tensor,
    tokens: tl.tensor,
    WEIGHTING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for leader in range(first_set, last_set, ROWS):
        index = leader + tl.arange(0, ROWS).to(tl.int64)
        first, end = extent(offsets, index, index < last_set, sets, tokens)
        top, total, mean = totals(norms, None, 0, weights, dots, first, end, WEIGHTING, BLOCK)
        peak = tl.full((ROWS,), 0, tl.float32)
        for done in range(0, tl.max(end - first), BLOCK):
            token = first[:, None] + (done + tl.arange(0, BLOCK))[None, :]
            norm = tl.load(norms + token, token < end[:, None], 0.0)
            value = coefficient(norm, weights, token, top[:, None], total[:, None], WEIGHTING)
            if dots is None:
                peak = tl.maximum(peak, tl.max(tl.abs(value), 1))
            else:
                excess = tl.load(dots + token, norm != 0, 0.0) - mean[:, None]
                if norms_gradient is not None:
                    slope = _unscaled(norm, weights, token, 0.0, "given") * 2 * norm * excess
                    tl.store(norms_gradient + token, slope if WEIGHTING == "length" else 0.0, token < end[:, None])
                if WEIGHTING == "norm":
                    value = excess * value
                elif WEIGHTING == "trace":
                    value = _divided(excess, total[:, None])
                else:
                    value = excess * norm * norm if WEIGHTING == "length" else excess
            if out is not None:
                tl.store(out + token, tl.where(norm == 0, 0.0, value), token < end[:, None])
        if peaks is not None:
            tl.store(peaks + index, peak, index < last_set)


@triton.jit
def sweep(
    norms: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    first_set: tl.tensor,
    last_set: tl.tensor,
    sets: tl.tensor,
    tokens: tl.tensor,
    WEIGHTING: tl.constexpr,
    dots: tl.tensor = None,
    peaks: tl.tensor = None,
    norms_gradient: tl.tensor = None,
    offsets: tl.tensor = None,
) -> None:
    """Fill `out` with the coefficients of some sets, and `peaks` with the largest magnitude among each set's.

    Given `dots`, which is the gradient of the coefficients, `out` gets the gradient of the weights instead. Under
    "norm" it gets that of the norms, which under the other weightings goes to `norms_gradient`.
    """
    if tokens <= _SHORT:
        _sweep(
            norms,
            weights,
            dots,
            out,
            peaks,
            norms_gradient,
            offsets,
            first_set,
            last_set,
            sets,
            tokens,
            WEIGHTING,
            _SHORT_ROWS,
            32,
        )
    else:
        _sweep(
            norms,
            weights,
            dots,
            out,
            peaks,
            norms_gradient,
            offsets,
            first_set,
            last_set,
            sets,
            tokens,
            WEIGHTING,
            1,
            512,
        )


@kernel
def mixture_weights_kernel(
    norms: tl.tensor,
    weights: tl.tensor,
    dots: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    norms_gradient: tl.tensor,
    sets: tl.int64,
    tokens: tl.int64,
    each: tl.int64,
    WEIGHTING: tl.constexpr,
) -> None:
    first = program() * each
    last = tl.minimum(first + each, sets)
    sweep(norms, weights, out, first, last, sets, tokens, WEIGHTING, dots, None, norms_gradient, offsets)


def coefficients(
    norms: Tensor,
    weights: Tensor | None,
    out: Tensor | None,
    sets: int,
    tokens: int,
    weighting: str,
    dots: Tensor | None = None,
    offsets: Tensor | None = None,
    norms_gradient: Tensor | None = None,
) -> None:
    """Run `sweep` on all the sets."""
    each = _SHORT_ROWS.value if tokens <= _SHORT.value else 1
    tensors = norms, weights, dots, offsets, out, norms_gradient
    options = Options(maxnreg=168)  # left to choose, the assembler spills
    launch(mixture_weights_kernel, cdiv(sets, each), options, *tensors, sets, tokens, each, weighting)


def coefficients_backward(call: Call, offsets: Tensor | None) -> None:
    """Fill the gradients of the norms and the weights that are wanted."""
    out, of_norms = call.weights_gradient, call.norms_gradient
    if call.weighting == "norm":
        if out is not None:  # the softmax ignores any weights
            out.zero_()
        out, of_norms = of_norms, None
    sizes = call.batch, call.tokens, call.weighting
    coefficients(call.norms, call.weights, out, *sizes, call.result_gradient, offsets, of_norms)
