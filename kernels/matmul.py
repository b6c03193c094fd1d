"""Real matrix products of float16 planes, ending in the Born rule or in a scaled store."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.fold import fold
from qlayers.kernels.launch import Options, cdiv, floats, kernel, launch, limits
from qlayers.kernels.numerics import UNIT_INVERSE, clamped, product, scale_and_inverse
from qlayers.kernels.tiles import parts, store

_TILE = tl.constexpr(128)
_BAND = tl.constexpr(16)  # rows of tiles that run together and share their operands in the L2 cache
_LONGEST_SPAN = 2**24


@triton.jit
def _place(index: tl.tensor, height: tl.tensor, width: tl.tensor) -> Any:
    top = index // width // _BAND * _BAND
    band = tl.minimum(height - top, _BAND)
    within = index - top * width
    return (top + within % band).to(tl.int64), within // band


@triton.jit
def _operand(
    planes: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    DOWN: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Any:
    """The first tile of planes that are contracted along their rows or `DOWN` their columns, and the step to the next.

    Past the edge of the result it repeats the last row or wraps round, which spares the loop a mask.
    """
    stride = tl.cast(pitch, tl.int64) * (2 if SPLIT else 1)
    if DOWN:
        column = (outer + tl.arange(0, _TILE)) % pitch
        pointers = planes + ((inner + tl.arange(0, DEPTH)) * stride)[:, None] + column[None, :]
    else:
        row = outer + tl.minimum(tl.arange(0, _TILE), tl.minimum(rows - 1 - outer, _TILE).to(tl.int32)).to(tl.int64)
        pointers = planes + (row * stride)[:, None] + (inner + tl.arange(0, DEPTH))[None, :]
    return pointers, DEPTH * stride if DOWN else DEPTH


@triton.jit
def _read(pointers: tl.tensor, pitch: tl.tensor, remaining: tl.tensor, DOWN: tl.constexpr, SPLIT: tl.constexpr) -> Any:
    """Halves `[_TILE, DEPTH]`."""
    if DOWN:
        inside = (tl.arange(0, pointers.shape[0]) < remaining)[:, None]
        high = tl.trans(tl.load(pointers, inside, 0.0))
        low = tl.trans(tl.load(pointers + pitch, inside, 0.0)) if SPLIT else high
    else:
        high = tl.load(pointers)
        low = tl.load(pointers + pitch) if SPLIT else high
    return high, low


@triton.jit
def _multiply(
    a: tl.tensor,
    a_rows: tl.tensor,
    a_pitch: tl.tensor,
    top: tl.tensor,
    b: tl.tensor,
    b_rows: tl.tensor,
    b_pitch: tl.tensor,
    left: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    A_DOWN: tl.constexpr,
    B_DOWN: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    a, a_step = _operand(a, a_rows, a_pitch, top, first, A_DOWN, DEPTH, SPLIT)
    b, b_step = _operand(b, b_rows, b_pitch, left, first, B_DOWN, DEPTH, SPLIT)
    total = tl.full((_TILE, _TILE), 0, tl.float32)
    for done in range(0, length, DEPTH):
        a_high, a_low = _read(a, a_pitch, length - done, A_DOWN, SPLIT)
        b_high, b_low = _read(b, b_pitch, length - done, B_DOWN, SPLIT)
        # Triton folds this sum into a lone product, which is right for the lower precisions, but not into a chain.
        total += product(a_high, a_low, tl.trans(b_high), tl.trans(b_low), SPLIT)
        a, b = a + a_step, b + b_step
    return total


@kernel
def born_kernel(
    kets: tl.tensor,
    vectors: tl.tensor,
    coefficients: tl.tensor,
    amplitudes: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    group: tl.int64,
    stride: tl.int64,
    straddles: tl.int64,
    width: tl.tensor,
    pitch: tl.tensor,
    CLAMP: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Each tile takes `stride` kets and sums c · |⟨v|ψ⟩|² over each group of them that it meets."""
    operators, across = width // 2, tl.cdiv(width, _TILE)
    tile, left = _place(tl.program_id(0), tl.num_programs(0) // across, across)
    top, left = tile * stride, left * _TILE
    count = tl.minimum(stride, rows - top).to(tl.int32)
    total = _multiply(kets, rows, pitch, top, vectors, width, pitch, left, 0, pitch, False, False, DEPTH, SPLIT)
    total *= UNIT_INVERSE * UNIT_INVERSE
    local = tl.arange(0, _TILE)
    if amplitudes is not None:
        store(amplitudes, top + local, local < count, left, width, total)
    x, y = parts(total)
    squares = x * x + y * y
    if coefficients is not None:
        squares *= tl.load(coefficients + top + local, local < count, 0.0)[:, None]
    if group == 1:
        store(out, top + local, local < count, left // 2, operators, clamped(squares) if CLAMP else squares)
    else:
        column = left // 2 + tl.arange(0, _TILE // 2)
        for owner in range(top // group, tl.cdiv(top + count, group)):
            first = tl.maximum(owner * group - top, 0).to(tl.int32)
            last = tl.minimum((owner + 1) * group - top, count).to(tl.int32)
            sums = tl.sum(tl.where(((local >= first) & (local < last))[:, None], squares, 0.0), 0)
            tl.store(
                out + (owner + tile * straddles) * operators + column,
                clamped(sums) if CLAMP else sums,
                column < operators,
            )


@kernel
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    peaks: tl.tensor,
    out: tl.tensor,
    height: tl.int64,
    inner: tl.int64,
    span: tl.int64,
    share: tl.int64,
    dim: tl.tensor,
    a_pitch: tl.tensor,
    b_pitch: tl.tensor,
    A_DOWN: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Each term of `out` takes `span` of the inner axis."""
    tiles_down, tiles_across = tl.cdiv(height, _TILE).to(tl.int32), tl.cdiv(2 * dim, _TILE)
    term = tl.program_id(0) // (tiles_down * tiles_across)
    down, across = _place(tl.program_id(0) % (tiles_down * tiles_across), tiles_down, tiles_across)
    top, left = down * _TILE, across * _TILE
    first = term * span if A_DOWN else 0
    length = tl.minimum(span, inner - first).to(tl.int32)
    total = _multiply(a, height, a_pitch, top, b, inner, b_pitch, left, first, length, A_DOWN, True, DEPTH, SPLIT)
    row = top + tl.arange(0, _TILE)
    _, inverse = scale_and_inverse(tl.load(peaks + row // share, row < height, 0.0))
    store(out, term * height + row, row < height, left, 2 * dim, total * UNIT_INVERSE * inverse[:, None])


def _depth_and_options(planes: Tensor) -> tuple[int, bool, Options]:
    split = planes.shape[1] == 2
    return 64 if limits(planes.device).hopper or not split else 32, split, Options(num_warps=8, num_stages=3)


def born(
    kets: Tensor,
    vectors: Tensor,
    coefficients: Tensor | None,
    tokens: int,
    clamp: bool,
    amplitudes: Tensor | None,
    result: Tensor,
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
    sizes = rows, group, stride, straddles, 2 * operators, pitch, clamp, depth, split
    launch(born_kernel, cdiv(rows, stride) * across, options, kets, vectors, coefficients, amplitudes, partial, *sizes)
    fold(partial, result, batch, tokens, operators, size if straddles else 1, clamp)


def combine_vectors(weighed: Tensor, vectors: Tensor, peaks: Tensor, tokens: int, dim: int, out: Tensor) -> None:
    """Fill `out`, complex `[kets, dim]`, with the weighed amplitudes times the doubled vectors."""
    height, inner = weighed.shape[0], vectors.shape[0]
    depth, split, options = _depth_and_options(weighed)
    programs = cdiv(height, _TILE.value) * cdiv(2 * dim, _TILE.value)
    sizes = height, inner, inner, tokens, dim, weighed.shape[2], vectors.shape[2], False, depth, split
    launch(matmul_kernel, programs, options, weighed, vectors, peaks, out, *sizes)


def combine_kets(weighed: Tensor, kets: Tensor, peaks: Tensor, operators: int, dim: int) -> Tensor:
    """Return the transposed weighed amplitudes times the kets, in as many terms as it takes to fill the device."""
    inner = kets.shape[0]
    depth, split, options = _depth_and_options(weighed)
    tiles = cdiv(2 * operators, _TILE.value) * cdiv(2 * dim, _TILE.value)
    steps = cdiv(cdiv(inner, depth), max(limits(kets.device).processors // tiles, 1))
    span = min(max(steps, 4) * depth, _LONGEST_SPAN)
    terms = cdiv(inner, span)
    out = floats(kets, terms, 2 * operators, 2 * dim)
    sizes = 2 * operators, inner, span, 2, dim, weighed.shape[2], kets.shape[2], True, depth, split
    launch(matmul_kernel, terms * tiles, options, weighed, kets, peaks, out, *sizes)
    return out
