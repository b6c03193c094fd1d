"""ρ = Σ_l c_l ψ_l ψ_l† from kets as they lie in memory. Half of the tiles are computed, and each is stored twice."""

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, fitted, floats, kernel, launch, limits
from qlayers.kernels.common.numerics import UNIT_INVERSE, UNIT_SCALE, halves, product, reciprocal, scale_and_inverse
from qlayers.kernels.common.split_reduce import sum_partials
from qlayers.kernels.common.tiles import (
    alternate_rows,
    live_end,
    load,
    load_complex,
    program,
    store_hermitian,
    tile_pair,
)


@kernel
def mixture_matrix_fwd_kernel(
    kets: tl.tensor,
    norms: tl.tensor,
    coefficients: tl.tensor,
    peaks: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    stride: tl.int64,
    spans: tl.int64,
    span: tl.int64,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
    PACKED: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(dim, BLOCK)
    matrix = program() // (tiles * (tiles // 2 + 1))
    down, across, new = tile_pair(program() % (tiles * (tiles // 2 + 1)), tiles)
    if new:
        owner, first = matrix // spans, matrix % spans * span
        scale, inverse = scale_and_inverse(tl.load(peaks + owner))
        end = live_end(norms + owner * stride, first, tl.minimum(first + span, tokens), 128)
        real = tl.full((BLOCK, BLOCK), 0, tl.float32)
        imaginary = tl.full((BLOCK, BLOCK), 0, tl.float32)
        for start in tl.range(first, end, TOKENS, num_stages=3):
            token = start + tl.arange(0, TOKENS).to(tl.int64)
            row = owner * stride + token
            norm = tl.load(norms + row, token < end, 0.0)[:, None]
            weight = tl.load(coefficients + owner * tokens + token, token < end, 0.0)[:, None] * scale
            shrink = reciprocal(norm)
            if COMPLEX:
                a, b = load_complex(kets, row, token < end, down * BLOCK, dim, BLOCK)
                x, y = load_complex(kets, row, token < end, across * BLOCK, dim, BLOCK)
                a, b = _unit(a, norm, shrink) * weight, _unit(b, norm, shrink) * weight
                left_high, left_low = halves(tl.trans(alternate_rows(a, b)))
                x_high, x_low = halves(_unit(x, norm, shrink) * UNIT_SCALE)
                y_high, y_low = halves(_unit(y, norm, shrink) * UNIT_SCALE)
                real += product(
                    left_high, left_low, alternate_rows(x_high, y_high), alternate_rows(x_low, y_low), SPLIT
                )
                imaginary += product(
                    left_high, left_low, alternate_rows(-y_high, x_high), alternate_rows(-y_low, x_low), SPLIT
                )
            else:
                a = load(kets, row, token < end, down * BLOCK, dim, BLOCK)
                x = load(kets, row, token < end, across * BLOCK, dim, BLOCK)
                left_high, left_low = halves(tl.trans(_unit(a, norm, shrink) * weight))
                x_high, x_low = halves(_unit(x, norm, shrink) * UNIT_SCALE)
                real += product(left_high, left_low, x_high, x_low, SPLIT)
        real, imaginary = real * UNIT_INVERSE * inverse, imaginary * UNIT_INVERSE * inverse
        one = matrix + tl.arange(0, 1)
        store_hermitian(
            out, one, one >= 0, down * BLOCK, across * BLOCK, dim, real[None, :, :], imaginary[None, :, :], PACKED
        )


@triton.jit
def _unit(part: tl.tensor, norm: tl.tensor, shrink: tl.tensor) -> tl.tensor:
    return tl.where(norm == 0, 0.0, part * shrink)  # a product alone would let a masked NaN through


def gram(
    kets: Tensor,
    norms: Tensor,
    coefficients: Tensor,
    peaks: Tensor,
    dim: int,
    split: bool,
    out: Tensor,
    shared: bool = False,
) -> None:
    """Fill `out` with the matrices: complex, or if it is real, packed as Re ρ + Im ρ. The kets may be `shared`."""
    batch, tokens = coefficients.shape
    block = fitted(dim, 64)
    tiles = cdiv(dim, block)
    pairs = tiles * (tiles // 2 + 1)
    processors, hopper = limits(kets.device)
    wanted = max(2 * processors // (batch * pairs), 1)
    span = max(cdiv(tokens, wanted * 16), 16) * 16
    spans = cdiv(tokens, span)
    width = dim * dim * (2 if out.is_complex() else 1)
    partial = out if spans == 1 else floats(kets, batch * spans, width)
    step = (32 if hopper else 16) // (2 if kets.is_complex() else 1)
    sizes = (
        tokens,
        0 if shared else tokens,
        spans,
        span,
        dim,
        kets.is_complex(),
        not out.is_complex(),
        split,
        block,
        step,
    )
    options = Options(num_warps=block // 16, num_stages=3, maxnreg=255)  # left to choose, the assembler may spill
    if (
        launch(
            mixture_matrix_fwd_kernel, batch * spans * pairs, options, kets, norms, coefficients, peaks, partial, *sizes
        )
        or spans > 1
    ):
        sum_partials(partial, out, batch, spans, width)
