"""p_bg = ⟨v_g|ρ_b|v_g⟩ and its two adjoints as matrix products with projectors that exist only as tiles on the chip.

With v = x + iy, row i of a packed projector is (x_i + y_i) x + (y_i − x_i) y. A program keeps a block of x and y in
registers and walks down i. Each of the three products takes B · G · D² multiply-adds.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.fold import fold
from qlayers.kernels.launch import Options, cdiv, fitted, floats, kernel, launch, limits
from qlayers.kernels.numerics import UNIT_INVERSE, UNIT_SCALE, halves, product, reciprocal, scale_and_inverse
from qlayers.kernels.tiles import (
    load,
    load_complex,
    load_halves,
    program,
    store,
    store_complex,
    store_hermitian,
    tile_pair,
)

_OPERATORS = tl.constexpr(64)
_MATRICES = tl.constexpr(64)
_SIDE = tl.constexpr(8)
_DEPTH = tl.constexpr(32)


@triton.jit
def _row_factors(vectors: tl.tensor, g: tl.tensor, live: tl.tensor, shrink: tl.tensor, i: Any, dim: Any) -> Any:
    x = tl.load(vectors + 2 * (g * dim + i), live, 0.0) * shrink
    y = tl.load(vectors + 2 * (g * dim + i) + 1, live, 0.0) * shrink
    return (x + y)[:, None], (y - x)[:, None]


@kernel
def expect_kernel(
    planes: tl.tensor,
    peaks: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    terms: tl.int64,
    span: tl.int64,
    operators: Any,
    dim: Any,
    pitch: Any,
    CLAMP: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each of `terms` programs for a tile of the result takes `span` rows i."""
    groups = tl.cdiv(operators, _OPERATORS)
    first_operator = tl.program_id(0) % groups * _OPERATORS
    g = first_operator + tl.arange(0, _OPERATORS).to(tl.int64)
    term = program() // groups % terms
    matrix = program() // groups // terms * _MATRICES + tl.arange(0, _MATRICES)
    shrink = reciprocal(tl.load(norms + g, g < operators, 0.0))
    first, last = (term * span).to(tl.int32), tl.minimum((term + 1) * span, dim).to(tl.int32)
    total = tl.full((_OPERATORS, _MATRICES), 0, tl.float32)
    for left in range(0, dim, BLOCK):
        x, y = load_complex(vectors, g, g < operators, left, dim, BLOCK)
        x, y = x * shrink[:, None] * UNIT_SCALE, y * shrink[:, None] * UNIT_SCALE
        for i in tl.range(first, last, num_stages=3):
            plus, minus = _row_factors(vectors, g, g < operators, shrink, i, dim)
            high, low = halves(plus * x + minus * y)
            s_high, s_low = load_halves(planes, matrix * dim + i, matrix < batch, left, pitch, BLOCK, SPLIT)
            # A factor keeps even a lone product's sum, which is long, out of the tensor cores.
            total += product(high, low, tl.trans(s_high), tl.trans(s_low), SPLIT) * (2 * UNIT_INVERSE)
    _, inverse = scale_and_inverse(tl.load(peaks + matrix, matrix < batch, 0.0))
    total *= inverse[None, :]
    if CLAMP:
        total = tl.where((total < 0) & (terms == 1), 0.0, total)
    store(out, matrix * terms + term, matrix < batch, first_operator, operators, tl.trans(total))


@kernel
def sum_projectors_kernel(
    upstream: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    operators: Any,
    dim: Any,
    SPLIT: tl.constexpr,
) -> None:
    """The columns of the product are the real and imaginary parts of one square block of the projectors."""
    tiles = tl.cdiv(dim, _SIDE)
    matrix = program() // (tiles * (tiles // 2 + 1)) * _MATRICES + tl.arange(0, _MATRICES)
    down, across, new = tile_pair(program() % (tiles * (tiles // 2 + 1)), tiles)
    if new:
        total = tl.full((_MATRICES, 2 * _SIDE * _SIDE), 0, tl.float32)
        for start in tl.range(0, operators, _DEPTH, num_stages=3):
            g = start + tl.arange(0, _DEPTH).to(tl.int64)
            shrink = reciprocal(tl.load(norms + g, g < operators, 0.0))[:, None]
            a, b = load_complex(vectors, g, g < operators, down * _SIDE, dim, _SIDE)
            x, y = load_complex(vectors, g, g < operators, across * _SIDE, dim, _SIDE)
            a, b = (a * shrink * UNIT_SCALE)[:, :, None], (b * shrink * UNIT_SCALE)[:, :, None]
            x, y = (x * shrink)[:, None, :], (y * shrink)[:, None, :]
            high, low = halves(tl.reshape(tl.join(a * x + b * y, b * x - a * y), (_DEPTH, 2 * _SIDE * _SIDE)))
            factors = load(upstream, matrix, matrix < batch, start, operators, _DEPTH)
            scale, inverse = scale_and_inverse(tl.max(tl.abs(factors), 1))
            factors_high, factors_low = halves(factors * scale[:, None])
            total += product(factors_high, factors_low, high, low, SPLIT) * (inverse * UNIT_INVERSE)[:, None]
        real, imaginary = tl.split(tl.reshape(total, (_MATRICES, _SIDE, _SIDE, 2)))
        store_hermitian(out, matrix, matrix < batch, down * _SIDE, across * _SIDE, dim, real, imaginary, False)


@kernel
def pull_vectors_kernel(
    planes: tl.tensor,
    peaks: tl.tensor,
    upstream: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    terms: tl.int64,
    spans: tl.int64,
    span: tl.int64,
    operators: Any,
    dim: Any,
    pitch: Any,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Tiles of Q_g = Σ_b u_bg S_b leave the tensor cores and are applied to v_g at once, from both sides.

    A job is a block of columns, a tile of matrices and a span of rows. A program adds its jobs into its own term of
    `out`, so it needs barriers between them but no atomics.
    """
    groups, blocks = tl.cdiv(operators, _OPERATORS), tl.cdiv(dim, BLOCK)
    first_operator = tl.program_id(0) % groups * _OPERATORS
    g = first_operator + tl.arange(0, _OPERATORS).to(tl.int64)
    term = program() // groups
    live, own = g < operators, term * operators + g
    shrink = reciprocal(tl.load(norms + g, live, 0.0))
    for job in range(term, tl.cdiv(batch, _MATRICES) * spans * blocks, terms):
        left = tl.cast(job % blocks * BLOCK, tl.int32)
        first = tl.cast(job // blocks % spans * span, tl.int32)
        matrix = job // blocks // spans * _MATRICES + tl.arange(0, _MATRICES)
        _, matrix_inverse = scale_and_inverse(tl.load(peaks + matrix, matrix < batch, 0.0))
        factors = load(upstream, matrix, matrix < batch, first_operator, operators, _OPERATORS)
        factors = tl.trans(factors * (matrix_inverse * UNIT_SCALE)[:, None])
        scale, inverse = scale_and_inverse(tl.max(tl.abs(factors), 1))
        high, low = halves(factors * scale[:, None])
        x, y = load_complex(vectors, g, live, left, dim, BLOCK)
        x, y = x * shrink[:, None], y * shrink[:, None]
        real = tl.full((_OPERATORS, BLOCK), 0, tl.float32)
        imaginary = tl.full((_OPERATORS, BLOCK), 0, tl.float32)
        for i in tl.range(first, tl.minimum(first + span, dim).to(tl.int32), num_stages=3):
            plus, minus = _row_factors(vectors, g, live, shrink, i, dim)
            s_high, s_low = load_halves(planes, matrix * dim + i, matrix < batch, left, pitch, BLOCK, SPLIT)
            entry = out + 2 * (own * dim + i)
            old_real, old_imaginary = tl.load(entry, live, 0.0), tl.load(entry + 1, live, 0.0)
            tile = product(high, low, s_high, s_low, SPLIT)
            real, imaginary = real + tile * plus, imaginary + tile * minus
            with_x = tl.sum(tile * x, 1) * UNIT_INVERSE * inverse
            with_y = tl.sum(tile * y, 1) * UNIT_INVERSE * inverse
            tl.store(entry, old_real + (with_x - with_y), live)
            tl.store(entry + 1, old_imaginary + (with_x + with_y), live)
        tl.debug_barrier()
        old_x, old_y = load_complex(out, own, live, left, dim, BLOCK)
        tl.debug_barrier()
        real, imaginary = real * UNIT_INVERSE * inverse[:, None], imaginary * UNIT_INVERSE * inverse[:, None]
        store_complex(out, own, live, left, dim, old_x + real, old_y + imaginary)
        tl.debug_barrier()


def expect(planes: Tensor, peaks: Tensor, vectors: Tensor, norms: Tensor, clamp: bool, result: Tensor) -> None:
    """Fill the result with ⟨v_g|ρ_b|v_g⟩, for the planes and peaks that `pack_hermitian` returns."""
    batch, (operators, dim) = peaks.shape[0], vectors.shape
    tiles = cdiv(batch, _MATRICES.value) * cdiv(operators, _OPERATORS.value)
    span = max(cdiv(dim, max(2 * limits(planes.device).processors // tiles, 1)), 8)
    terms = cdiv(dim, span)
    partial = result if terms == 1 else floats(planes, batch, terms, operators)
    sizes = batch, terms, span, operators, dim, planes.shape[2], clamp, planes.shape[1] == 2, fitted(dim, 64)
    launch(expect_kernel, tiles * terms, Options(num_stages=3), planes, peaks, vectors, norms, partial, *sizes)
    fold(partial, result, batch, terms, operators, clamp=clamp)


def sum_projectors(upstream: Tensor, vectors: Tensor, norms: Tensor, batch: int, split: bool, out: Tensor) -> None:
    """Fill `out`, complex `[batch, dim, dim]`, with Σ_g u_bg v_g v_g†."""
    operators, dim = vectors.shape
    tiles = cdiv(dim, _SIDE.value)
    programs = cdiv(batch, _MATRICES.value) * tiles * (tiles // 2 + 1)
    arguments = upstream, vectors, norms, out, batch, operators, dim, split
    launch(sum_projectors_kernel, programs, Options(num_stages=3), *arguments)


def pull_vectors(planes: Tensor, peaks: Tensor, upstream: Tensor, vectors: Tensor, norms: Tensor) -> Tensor:
    """Return Σ_b u_bg ρ_b v_g, complex `[terms, operators, dim]`, in as many terms as it takes to fill the device."""
    batch, (operators, dim) = peaks.shape[0], vectors.shape
    block, groups = fitted(dim, 64), cdiv(operators, _OPERATORS.value)
    wanted = max(2 * limits(planes.device).processors // groups, 1)
    jobs = cdiv(batch, _MATRICES.value) * cdiv(dim, block)
    span = max(cdiv(dim, max(wanted // jobs, 1)), 16)
    spans = cdiv(dim, span)
    terms = min(wanted, jobs * spans)
    out = torch.zeros((terms, operators, 2 * dim), dtype=torch.float32, device=planes.device)
    sizes = batch, terms, spans, span, operators, dim, planes.shape[2], planes.shape[1] == 2, block
    launch(
        pull_vectors_kernel, groups * terms, Options(num_stages=3), planes, peaks, upstream, vectors, norms, out, *sizes
    )
    return out
