"""The coefficient of each unit ket in a mixture, and its adjoint. Both need sums over the whole sequence."""

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.launch import Options, cdiv, floats, kernel, launch
from qlayers.kernels.numerics import LOWEST
from qlayers.kernels.tiles import load, program, store

# One compiled kernel holds a tile for short sequences and one for long, so that no length compiles anything.
_SHORT = tl.constexpr(96)
_SHORT_ROWS = tl.constexpr(16)


@triton.jit
def _unscaled(norm: tl.tensor, weight: tl.tensor, top: tl.tensor, WEIGHTING: tl.constexpr) -> tl.tensor:
    if WEIGHTING == "length":
        weight = weight * norm * norm
    return tl.where(norm == 0, 0.0, tl.exp(norm - top[:, None]) if WEIGHTING == "norm" else weight)


@triton.jit
def _sweep(
    norms: tl.tensor,
    weights: tl.tensor,
    dots: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    WEIGHTING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program() * ROWS + tl.arange(0, ROWS)
    live = row < batch
    top = tl.full((ROWS,), LOWEST, tl.float32)
    if WEIGHTING == "norm":
        tops = tl.full((ROWS, BLOCK), LOWEST, tl.float32)
        for start in range(0, tokens, BLOCK):  # Triton 3.6 crashes on a loop that reduces a load directly
            tops = tl.maximum(tops, load(norms, row, live, start, tokens, BLOCK))
        top = tl.max(tops, 1)
    share = tl.full((ROWS,), 1, tl.float32)
    mean = tl.full((ROWS,), 0, tl.float32)
    if WEIGHTING != "length":
        total = tl.full((ROWS,), 0, tl.float32)
        for start in range(0, tokens, BLOCK):
            weight = 1.0 if weights is None else load(weights, row, live, start, tokens, BLOCK)
            unscaled = _unscaled(load(norms, row, live, start, tokens, BLOCK), weight, top, WEIGHTING)
            total += tl.sum(unscaled, 1)
            if dots is not None:
                mean += tl.sum(unscaled * load(dots, row, live, start, tokens, BLOCK), 1)
        # Exact division: a token that has all the weight must get a gradient of zero, not of a rounding error.
        share = tl.where(total == 0, 0.0, tl.div_rn(share, total))
        mean = tl.where(total == 0, 0.0, tl.div_rn(mean, total))
    peak = tl.full((ROWS,), 0, tl.float32)
    for start in range(0, tokens, BLOCK):
        norm = load(norms, row, live, start, tokens, BLOCK)
        weight = 1.0 if weights is None else load(weights, row, live, start, tokens, BLOCK)
        value = _unscaled(norm, weight, top, WEIGHTING) * share[:, None]
        if dots is None:
            peak = tl.maximum(peak, tl.max(tl.abs(value), 1))
        else:
            excess = load(dots, row, live, start, tokens, BLOCK) - mean[:, None]
            value = tl.where(norm == 0, 0.0, excess * (value if WEIGHTING == "norm" else share[:, None]))
        store(out, row, live, start, tokens, value)
    if peaks is not None:
        tl.store(peaks + row, peak, live)


@kernel
def coefficients_kernel(
    norms: tl.tensor,
    weights: tl.tensor,
    dots: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    batch: tl.int64,
    tokens: tl.int64,
    WEIGHTING: tl.constexpr,
) -> None:
    if tokens <= _SHORT:
        _sweep(norms, weights, dots, out, peaks, batch, tokens, WEIGHTING, _SHORT_ROWS, 32)
    else:
        _sweep(norms, weights, dots, out, peaks, batch, tokens, WEIGHTING, 1, 512)


def _launch(tensors: tuple[Tensor | None, ...], batch: int, tokens: int, weighting: str) -> None:
    programs = cdiv(batch, _SHORT_ROWS.value) if tokens <= _SHORT.value else batch
    launch(coefficients_kernel, programs, Options(), *tensors, batch, tokens, weighting)


def coefficients(
    norms: Tensor, weights: Tensor | None, batch: int, tokens: int, weighting: str
) -> tuple[Tensor, Tensor]:
    """Return the coefficients `[batch, tokens]` and the largest magnitude among each row's."""
    out, peaks = floats(norms, batch, tokens), floats(norms, batch)
    _launch((norms, weights, None, out, peaks), batch, tokens, weighting)
    return out, peaks


def coefficients_backward(
    norms: Tensor, weights: Tensor | None, dots: Tensor, out: Tensor, batch: int, tokens: int, weighting: str
) -> None:
    """Turn `dots`, the gradient of the coefficients, into that of the weights or, under "norm", of the norms."""
    _launch((norms, weights, dots, out, None), batch, tokens, weighting)
