"""Real matrix products of float16 planes, ending in the Born rule or in a scaled store."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.fold import fold
from qlayers.kernels.launch import Options, cdiv, floats, kernel, launch, limits
from qlayers.kernels.numerics import UNIT_INVERSE, product, scale_and_inverse
from qlayers.kernels.tiles import load_halves, parts, program, store

_TILE = tl.constexpr(128)
_BAND = tl.constexpr(16)  # rows of tiles that run together and share their operands in the L2 cache


@triton.jit
def _place(index: tl.tensor, height: tl.tensor, width: Any) -> Any:
    top = index // (_BAND * width) * _BAND
    band = tl.minimum(height - top, _BAND)
    within = index % (_BAND * width)
    return top + within % band, (within // band).to(tl.int32)


@triton.jit
def _operand(
    planes: tl.tensor,
    rows: tl.tensor,
    pitch: Any,
    outer: tl.tensor,
    inner: Any,
    DOWN: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Any:
    """A tile `[_TILE, DEPTH]` of planes that are contracted along their rows, or `DOWN` their columns."""
    if DOWN:
        row = inner + tl.arange(0, DEPTH).to(tl.int64)
        high, low = load_halves(planes, row, row < rows, outer.to(tl.int32), pitch, _TILE, SPLIT)
        high, low = tl.trans(high), tl.trans(low)
    else:
        row = outer + tl.arange(0, _TILE).to(tl.int64)
        high, low = load_halves(planes, row, row < rows, inner, pitch, DEPTH, SPLIT)
    return high, low


@triton.jit
def _multiply(
    a: tl.tensor,
    a_rows: tl.tensor,
    a_pitch: Any,
    top: tl.tensor,
    b: tl.tensor,
    b_rows: tl.tensor,
    b_pitch: Any,
    left: tl.tensor,
    first: Any,
    last: Any,
    A_DOWN: tl.constexpr,
    B_DOWN: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    total = tl.full((_TILE, _TILE), 0, tl.float32)
    for step in range(first, last):
        a_high, a_low = _operand(a, a_rows, a_pitch, top, step * DEPTH, A_DOWN, DEPTH, SPLIT)
        b_high, b_low = _operand(b, b_rows, b_pitch, left, step * DEPTH, B_DOWN, DEPTH, SPLIT)
        # Triton folds this sum into a lone product, which is right for the lower precisions, but not into a chain.
        total += product(a_high, a_low, tl.trans(b_high), tl.trans(b_low), SPLIT)
    return total


@kernel
def born_kernel(
    kets: tl.tensor,
    vectors: tl.tensor,
    coefficients: Any,
    amplitudes: Any,
    out: tl.tensor,
    rows: tl.int64,
    group: tl.int64,
    stride: tl.int64,
    straddles: tl.int64,
    operators: Any,
    pitch: Any,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Each tile takes `stride` kets and sums c · |⟨v|ψ⟩|² over each group of them that it meets."""
    tile, across = _place(program(), tl.cdiv(rows, stride), tl.cdiv(2 * operators, _TILE))
    top, left = tile * stride, across * _TILE
    end = tl.minimum(top + stride, rows)
    total = _multiply(
        kets, end, pitch, top, vectors, 2 * operators, pitch, left, 0, pitch // DEPTH, False, False, DEPTH, SPLIT
    )
    total *= UNIT_INVERSE * UNIT_INVERSE
    row = top + tl.arange(0, _TILE)
    if amplitudes is not None:
        store(amplitudes, row, row < end, left, 2 * operators, total)
    x, y = parts(total)
    squares = x * x + y * y
    if coefficients is not None:
        squares *= tl.load(coefficients + row, row < end, 0.0)[:, None]
    if group == 1:
        store(out, row, row < end, left // 2, operators, squares)
    else:
        column = left // 2 + tl.arange(0, _TILE // 2)
        for owner in range(top // group, tl.cdiv(end, group)):
            owned = (row >= owner * group) & (row < tl.minimum((owner + 1) * group, end))
            sums = tl.sum(tl.where(owned[:, None], squares, 0.0), 0)
            tl.store(out + (owner + tile * straddles) * operators + column, sums, column < operators)


@kernel
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    peaks: tl.tensor,
    out: tl.tensor,
    height: tl.int64,
    inner: tl.int64,
    steps: tl.int64,
    share: tl.int64,
    dim: Any,
    a_pitch: Any,
    b_pitch: Any,
    A_DOWN: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    tiles_down, tiles_across = tl.cdiv(height, _TILE), tl.cdiv(2 * dim, _TILE)
    term = program() // (tiles_down * tiles_across)
    down, across = _place(program() % (tiles_down * tiles_across), tiles_down, tiles_across)
    top, left = down * _TILE, across * _TILE
    first, last = (term * steps).to(tl.int32), tl.minimum((term + 1) * steps, tl.cdiv(inner, DEPTH)).to(tl.int32)
    if A_DOWN:  # tokens may pass 2^31
        first, last = first.to(tl.int64), last.to(tl.int64)
    a_rows = inner if A_DOWN else height
    total = _multiply(a, a_rows, a_pitch, top, b, inner, b_pitch, left, first, last, A_DOWN, True, DEPTH, SPLIT)
    row = top + tl.arange(0, _TILE)
    _, inverse = scale_and_inverse(tl.load(peaks + row // share, row < height, 0.0))
    store(out, term * height + row, row < height, left, 2 * dim, total * UNIT_INVERSE * inverse[:, None])


def _depth_and_options(planes: Tensor) -> tuple[int, bool, Options]:
    split = planes.shape[1] == 2
    return 64 if limits(planes.device).roomy or not split else 32, split, Options(num_warps=8, num_stages=3)


def born(
    kets: Tensor, vectors: Tensor, coefficients: Tensor | None, tokens: int, amplitudes: Tensor | None, result: Tensor
) -> None:
    """Fill the result with Σ_l c_l |⟨v_g|ψ_l⟩|², from the planes of unit kets and doubled unit vectors."""
    rows, _, pitch = kets.shape
    operators, batch, size = vectors.shape[0] // 2, rows // tokens, _TILE.value
    across = cdiv(2 * operators, size)
    crowded = cdiv(rows, size) * across > limits(kets.device).processors
    whole = size // tokens * tokens
    if tokens == 1 or (tokens < 8 and crowded):  # so many sums in a tile would take longer than its product
        group, stride, straddles, slots = 1, size, 0, rows
    elif whole >= 120 or (whole and not crowded):
        group, stride, straddles, slots = tokens, whole, 0, batch
    else:
        group, stride, straddles, slots = tokens, size, 1, batch + cdiv(rows, size)
    partial = result if slots == batch else floats(kets, slots, operators)
    depth, split, options = _depth_and_options(kets)
    sizes = rows, group, stride, straddles, operators, pitch, depth, split
    launch(born_kernel, cdiv(rows, stride) * across, options, kets, vectors, coefficients, amplitudes, partial, *sizes)
    fold(partial, result, batch, tokens, operators, size if straddles else 1)


def combine_vectors(weighed: Tensor, vectors: Tensor, peaks: Tensor, tokens: int, dim: int, out: Tensor) -> None:
    """Fill `out`, complex `[kets, dim]`, with the weighed amplitudes times the doubled vectors."""
    height, inner = weighed.shape[0], vectors.shape[0]
    depth, split, options = _depth_and_options(weighed)
    programs = cdiv(height, _TILE.value) * cdiv(2 * dim, _TILE.value)
    sizes = height, inner, cdiv(inner, depth), tokens, dim, weighed.shape[2], vectors.shape[2], False, depth, split
    launch(matmul_kernel, programs, options, weighed, vectors, peaks, out, *sizes)


def combine_kets(weighed: Tensor, kets: Tensor, peaks: Tensor, operators: int, dim: int) -> Tensor:
    """Return the transposed weighed amplitudes times the kets, in as many terms as it takes to fill the device."""
    inner = kets.shape[0]
    depth, split, options = _depth_and_options(weighed)
    tiles = cdiv(2 * operators, _TILE.value) * cdiv(2 * dim, _TILE.value)
    steps = max(cdiv(cdiv(inner, depth), max(limits(kets.device).processors // tiles, 1)), 4)
    terms = cdiv(inner, steps * depth)
    out = floats(kets, terms, 2 * operators, 2 * dim)
    sizes = 2 * operators, inner, steps, 2, dim, weighed.shape[2], kets.shape[2], True, depth, split
    launch(matmul_kernel, terms * tiles, options, weighed, kets, peaks, out, *sizes)
    return out
