"""p_bg = ⟨v_g|ρ_b|v_g⟩ and its two adjoints as matrix products with projectors that exist only as tiles on the chip.

With v = x + iy, row i of a packed projector is (x_i + y_i) x + (y_i − x_i) y. A program keeps a block of x and y in
registers and walks down i. Each of the three products takes B · G · D² multiply-adds. Real vectors have y = 0,
and their sums of projectors are real.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import (
    Options,
    cdiv,
    fitted,
    floats,
    kernel,
    launch,
    limits,
    parts_of,
    short_of_registers,
)
from qlayers.kernels.common.numerics import (
    UNIT_INVERSE,
    UNIT_SCALE,
    clamped,
    halves,
    product,
    reciprocal,
    scale_and_inverse,
)
from qlayers.kernels.common.split_reduce import sum_partials
from qlayers.kernels.common.tiles import (
    load,
    load_halves,
    load_numbers,
    program,
    store,
    store_hermitian,
    store_numbers,
    tile_pair,
)
from qlayers.kernels.kets.normalize_fwd import scale_rows

_OPERATORS = tl.constexpr(64)
_MATRICES = tl.constexpr(64)
_SIDE = tl.constexpr(8)
_DEPTH = tl.constexpr(32)
_TERM_BYTES = 2**26


@triton.jit
def _own_vectors(
    vectors: tl.tensor, norms: tl.tensor, first: tl.tensor, operators: tl.tensor, dim: tl.tensor, PARTS: tl.constexpr
) -> Any:
    """Count a program's vectors from its first, so that their offsets fit in half as many registers."""
    g = tl.arange(0, _OPERATORS)
    live = g < operators - first
    return g, live, vectors + PARTS * first.to(tl.int64) * dim, reciprocal(tl.load(norms + first + g, live, 0.0))


@triton.jit
def _block_and_span(index: tl.tensor, span: tl.tensor, dim: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """The first column, and the first and last rows, of one part of a matrix."""
    blocks = tl.cdiv(dim, BLOCK)
    first = index // blocks * span
    return (index % blocks).to(tl.int32) * BLOCK, first.to(tl.int32), tl.minimum(first + span, dim).to(tl.int32)


@triton.jit
def _row_factors(
    vectors: tl.tensor,
    g: tl.tensor,
    live: tl.tensor,
    shrink: tl.tensor,
    i: tl.tensor,
    dim: tl.tensor,
    PARTS: tl.constexpr,
) -> Any:
    x = tl.load(vectors + PARTS * (g * dim + i), live, 0.0) * shrink
    y = tl.load(vectors + 2 * (g * dim + i) + 1, live, 0.0) * shrink if PARTS == 2 else 0.0
    return (x + y)[:, None], (y - x)[:, None]


@triton.jit
def _as_accumulator(tile: tl.tensor) -> tl.tensor:
    """The same values, in the registers of a product's result. What is made of them feeds the tensor cores directly."""
    return tl.dot(tl.full((tile.shape[0], 16), 0, tl.float16), tl.full((16, tile.shape[1]), 0, tl.float16), tile)


@kernel
def projectors_fwd_kernel(
    planes: tl.tensor,
    peaks: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    terms: tl.int64,
    span: tl.int64,
    operators: tl.tensor,
    dim: tl.tensor,
    pitch: tl.tensor,
    CLAMP: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Each of `terms` programs for a tile of the result takes a block of columns and `span` rows."""
    groups = tl.cdiv(operators, _OPERATORS)
    first_operator = tl.program_id(0) % groups * _OPERATORS
    term = program() // groups % terms
    matrix = program() // groups // terms * _MATRICES + tl.arange(0, _MATRICES)
    g, live, vectors, shrink = _own_vectors(vectors, norms, first_operator, operators, dim, PARTS)
    left, first, last = _block_and_span(term, span, dim, BLOCK)
    total = tl.full((_OPERATORS, _MATRICES), 0, tl.float32)
    x, y = load_numbers(vectors, g, live, left, dim, BLOCK, PARTS)
    x, y = _as_accumulator(x * shrink[:, None] * UNIT_SCALE), _as_accumulator(y * shrink[:, None] * UNIT_SCALE)
    for i in tl.range(first, last, num_stages=3):
        plus, minus = _row_factors(vectors, g, live, shrink, i, dim, PARTS)
        high, low = halves(plus * x + minus * y if PARTS == 2 else plus * x)
        s_high, s_low = load_halves(planes, matrix * dim + i, matrix < batch, left, pitch, BLOCK, SPLIT)
        # A factor keeps even a lone product's sum, which is long, out of the tensor cores.
        total += product(high, low, tl.trans(s_high), tl.trans(s_low), SPLIT) * (2 * UNIT_INVERSE)
    _, inverse = scale_and_inverse(tl.load(peaks + matrix, matrix < batch, 0.0))
    total *= inverse[None, :]
    if CLAMP:
        total = tl.where(terms == 1, clamped(total), total)
    store(out, matrix * terms + term, matrix < batch, first_operator, operators, tl.trans(total))


@kernel
def projectors_matrices_bwd_kernel(
    planes: tl.tensor,
    peaks: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    operators: tl.tensor,
    dim: tl.tensor,
    pitch: tl.tensor,
    SPLIT: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """The columns of the product are the parts of the entries of one square block of the projectors."""
    tiles = tl.cdiv(dim, _SIDE)
    matrix = program() // (tiles * (tiles // 2 + 1)) * _MATRICES + tl.arange(0, _MATRICES)
    down, across, new = tile_pair(program() % (tiles * (tiles // 2 + 1)), tiles)
    if new:
        # Loads with all three axes give each thread one operator, and so keep the outer product in its registers.
        i = (down * _SIDE + tl.arange(0, _SIDE))[None, :, None]
        j = (across * PARTS * _SIDE + tl.arange(0, PARTS * _SIDE))[None, None, :]
        total = tl.full((_MATRICES, PARTS * _SIDE * _SIDE), 0, tl.float32)
        for start in tl.range(0, operators, _DEPTH, num_stages=3):
            g = (start + tl.arange(0, _DEPTH))[:, None, None]
            vector = vectors + PARTS * (g.to(tl.int64) * dim)
            shrink = reciprocal(tl.load(norms + g, g < operators, 0.0))
            a = tl.load(vector + PARTS * i, (g < operators) & (i < dim), 0.0) * shrink
            pairs = tl.load(vector + j, (g < operators) & (j < PARTS * dim), 0.0) * shrink * UNIT_SCALE
            if PARTS == 2:
                b = tl.load(vector + 2 * i + 1, (g < operators) & (i < dim), 0.0) * shrink
                x, y = tl.split(tl.reshape(pairs, (_DEPTH, 1, _SIDE, 2)))
                conjugate, turned = tl.reshape(tl.join(x, -y), pairs.shape), tl.reshape(tl.join(y, x), pairs.shape)
                block = conjugate * a + turned * b
            else:
                block = pairs * a
            high, low = halves(tl.reshape(block, (_DEPTH, PARTS * _SIDE * _SIDE)))
            factors_high, factors_low = load_halves(planes, matrix, matrix < batch, start, pitch, _DEPTH, SPLIT)
            total += product(factors_high, factors_low, high, low, SPLIT) * UNIT_INVERSE
        total *= scale_and_inverse(tl.load(peaks + matrix, matrix < batch, 0.0))[1][:, None]
        if PARTS == 2:
            real, imaginary = tl.split(tl.reshape(total, (_MATRICES, _SIDE, _SIDE, 2)))
        else:
            real = tl.reshape(total, (_MATRICES, _SIDE, _SIDE))
            imaginary = tl.full(real.shape, 0, tl.float32)
        store_hermitian(out, matrix, matrix < batch, down * _SIDE, across * _SIDE, dim, real, imaginary, PARTS == 1)


@kernel
def projectors_vectors_bwd_kernel(
    planes: tl.tensor,
    peaks: tl.tensor,
    upstream: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    first_job: tl.int64,
    jobs_a_tile: tl.int64,
    span: tl.int64,
    operators: tl.tensor,
    dim: tl.tensor,
    pitch: tl.tensor,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Tiles of Q_g = Σ_b u_bg S_b leave the tensor cores and are applied to v_g at once, from both sides.

    A job is a block of columns, a tile of matrices and a span of rows. A program adds its job into its own term of
    `out`, so it needs barriers but no atomics.
    """
    groups = tl.cdiv(operators, _OPERATORS)
    first_operator = tl.program_id(0) % groups * _OPERATORS
    term = program() // groups
    job = first_job + term
    g, live, vectors, shrink = _own_vectors(vectors, norms, first_operator, operators, dim, PARTS)
    out += PARTS * (term * operators + first_operator) * dim
    left, first, last = _block_and_span(job % jobs_a_tile, span, dim, BLOCK)
    matrix = job // jobs_a_tile * _MATRICES + tl.arange(0, _MATRICES)
    _, matrix_inverse = scale_and_inverse(tl.load(peaks + matrix, matrix < batch, 0.0))
    factors = load(upstream, matrix, matrix < batch, first_operator, operators, _OPERATORS)
    factors = tl.trans(factors * (matrix_inverse * UNIT_SCALE)[:, None])
    scale, inverse = scale_and_inverse(tl.max(tl.abs(factors), 1))
    high, low = halves(factors * scale[:, None])
    x, y = load_numbers(vectors, g, live, left, dim, BLOCK, PARTS)
    x, y = x * shrink[:, None], y * shrink[:, None]
    real = tl.full((_OPERATORS, BLOCK), 0, tl.float32)
    imaginary = tl.full((_OPERATORS, BLOCK), 0, tl.float32)
    for i in tl.range(first, last, num_stages=3):
        plus, minus = _row_factors(vectors, g, live, shrink, i, dim, PARTS)
        s_high, s_low = load_halves(planes, matrix * dim + i, matrix < batch, left, pitch, BLOCK, SPLIT)
        entry = out + PARTS * (g * dim + i)
        old_real, old_imaginary = tl.load(entry, live, 0.0), tl.load(entry + 1, live, 0.0) if PARTS == 2 else 0.0
        tile = product(high, low, s_high, s_low, SPLIT)
        real, imaginary = real + tile * plus, imaginary + tile * minus
        with_x = tl.sum(tile * x, 1) * UNIT_INVERSE * inverse
        with_y = tl.sum(tile * y, 1) * UNIT_INVERSE * inverse if PARTS == 2 else 0.0
        tl.store(entry, old_real + (with_x - with_y), live)
        if PARTS == 2:
            tl.store(entry + 1, old_imaginary + (with_x + with_y), live)
    tl.debug_barrier()
    old_x, old_y = load_numbers(out, g, live, left, dim, BLOCK, PARTS)
    tl.debug_barrier()
    real, imaginary = real * UNIT_INVERSE * inverse[:, None], imaginary * UNIT_INVERSE * inverse[:, None]
    store_numbers(out, g, live, left, dim, old_x + real, old_y + imaginary, PARTS)


def _partition(planes: Tensor, tiles: int, dim: int) -> tuple[int, int, int]:
    """Cut a matrix into enough parts to fill the device. Return their width, their height and their number."""
    block = fitted(dim, 32 if short_of_registers(planes.device, dim) else 64)
    blocks = cdiv(dim, block)
    span = max(cdiv(dim, max(2 * limits(planes.device).processors // (tiles * blocks), 1)), 16)
    return block, span, blocks * cdiv(dim, span)


def expect(planes: Tensor, peaks: Tensor, vectors: Tensor, norms: Tensor, clamp: bool, result: Tensor) -> None:
    """Fill the result with ⟨v_g|ρ_b|v_g⟩, for the planes and peaks that `pack_hermitian` returns."""
    batch, (operators, dim) = peaks.shape[0], vectors.shape
    tiles = cdiv(batch, _MATRICES.value) * cdiv(operators, _OPERATORS.value)
    block, span, terms = _partition(planes, tiles, dim)
    partial = result if terms == 1 else floats(planes, batch, terms, operators)
    sizes = batch, terms, span, operators, dim, planes.shape[2], clamp, planes.shape[1] == 2, block, parts_of(vectors)
    launch(projectors_fwd_kernel, tiles * terms, Options(num_stages=3), planes, peaks, vectors, norms, partial, *sizes)
    sum_partials(partial, result, batch, terms, operators, clamp=clamp)


def sum_projectors(upstream: Tensor, vectors: Tensor, norms: Tensor, batch: int, split: bool, out: Tensor) -> None:
    """Fill `out`, `[batch, dim, dim]` in the vectors' field, with Σ_g u_bg v_g v_g†."""
    operators, dim = vectors.shape
    tiles = cdiv(dim, _SIDE.value)
    programs = cdiv(batch, _MATRICES.value) * tiles * (tiles // 2 + 1)
    planes, peaks = scale_rows(upstream, batch, operators, split)
    arguments = planes, peaks, vectors, norms, out, batch, operators, dim, planes.shape[2], split, parts_of(vectors)
    launch(projectors_matrices_bwd_kernel, programs, Options(num_stages=3), *arguments)


def pull_vectors(planes: Tensor, peaks: Tensor, upstream: Tensor, vectors: Tensor, norms: Tensor) -> Tensor:
    """Return Σ_b u_bg ρ_b v_g, as the parts of `[terms, operators, dim]`, in enough terms to fill the device."""
    batch, (operators, dim) = peaks.shape[0], vectors.shape
    groups, tiles = cdiv(operators, _OPERATORS.value), cdiv(batch, _MATRICES.value)
    block, span, jobs_a_tile = _partition(planes, groups * tiles, dim)
    jobs, wave = tiles * jobs_a_tile, max(2 * limits(planes.device).processors // groups, 1)
    terms = min(wave * max(_TERM_BYTES // (8 * wave * operators * dim), 1), jobs)
    out = torch.zeros((terms, operators, parts_of(vectors) * dim), dtype=torch.float32, device=planes.device)
    for first in range(0, jobs, terms):
        sizes = (
            batch,
            first,
            jobs_a_tile,
            span,
            operators,
            dim,
            planes.shape[2],
            planes.shape[1] == 2,
            block,
            parts_of(vectors),
        )
        programs = groups * min(terms, jobs - first)
        launch(
            projectors_vectors_bwd_kernel,
            programs,
            Options(num_stages=3),
            planes,
            peaks,
            upstream,
            vectors,
            norms,
            out,
            *sizes,
        )
    return out
