"""Real matrix products of float16 planes, ending in the Born rule or in a scaled store."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, floats, kernel, launch, limits
from qlayers.kernels.common.numerics import UNIT_INVERSE, clamped, product
from qlayers.kernels.common.sort_padding import Order, compact, first_slot, ket_at, slots_in_use
from qlayers.kernels.common.split_reduce import FEW_TERMS, few_terms, sum_partials
from qlayers.kernels.common.tiles import parts, scatter
from qlayers.kernels.measure.kets_bwd_prologue import CHUNK, TILE, Product, whole_tiles

_BAND = tl.constexpr(16)  # rows of tiles that run together and share their operands in the L2 cache
_OPTIONS = Options(num_warps=8, num_stages=3)
_LONGEST_SPAN = 2**24
_MOST_CHUNKS = 32  # chunks for each program, past which more partial sums repay the launch that adds them


@triton.jit
def _place(index: tl.tensor, height: tl.tensor, width: tl.tensor) -> Any:
    top = index // width // _BAND * _BAND
    band = tl.minimum(height - top, _BAND)
    within = index - top * width
    return (top + within % band).to(tl.int64), within // band


@triton.jit
def _operand(
    planes: tl.tensor,
    order: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    DOWN: tl.constexpr,
    AXIS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Any:
    """The first tile of planes that are contracted along their rows or `DOWN` their columns, and the step to the next.

    Past the edge of the result it repeats the last row or wraps round, which spares the loop a mask. The tile
    is laid out with the contracted `AXIS` that the product needs: Triton may not prefetch one that it must transpose.
    """
    stride = tl.cast(pitch, tl.int64) * (2 if SPLIT else 1)
    if DOWN:
        column = (outer + tl.arange(0, TILE)) % pitch
        pointers = (
            planes + tl.expand_dims((inner + tl.arange(0, DEPTH)) * stride, 1 - AXIS) + tl.expand_dims(column, AXIS)
        )
    else:
        row = outer + tl.minimum(tl.arange(0, TILE), tl.minimum(rows - 1 - outer, TILE).to(tl.int32)).to(tl.int64)
        if order is not None:
            row = ket_at(order, slots, row)
        pointers = planes + tl.expand_dims(row * stride, AXIS) + tl.expand_dims(inner + tl.arange(0, DEPTH), 1 - AXIS)
    return pointers, DEPTH * stride if DOWN else DEPTH


@triton.jit
def _read(
    pointers: tl.tensor,
    pitch: tl.tensor,
    remaining: tl.tensor,
    DOWN: tl.constexpr,
    AXIS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Any:
    if DOWN:
        inside = tl.expand_dims(tl.arange(0, pointers.shape[AXIS]) < remaining, 1 - AXIS)
        high = tl.load(pointers, inside, 0.0)
        low = tl.load(pointers + pitch, inside, 0.0) if SPLIT else high
    else:
        high = tl.load(pointers)
        low = tl.load(pointers + pitch) if SPLIT else high
    return high, low


@triton.jit
def _multiply(
    a: tl.tensor,
    order: tl.tensor,
    slots: tl.tensor,
    a_rows: tl.tensor,
    a_pitch: tl.tensor,
    top: tl.tensor,
    b: tl.tensor,
    b_rows: tl.tensor,
    b_pitch: tl.tensor,
    left: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    A_DOWN: tl.constexpr,
    B_DOWN: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    a, a_step = _operand(a, order, slots, a_rows, a_pitch, top, first, A_DOWN, 1, DEPTH, SPLIT)
    b, b_step = _operand(b, None, 0, b_rows, b_pitch, left, first, B_DOWN, 0, DEPTH, SPLIT)
    total = tl.full((TILE, TILE), 0, tl.float32)
    if scales is not None:
        scales += top + first // CHUNK * whole_tiles(a_rows)
    for done in tl.range(0, length, DEPTH, num_stages=3):
        if scales is not None:  # read later, they would cost sm_80 seventy registers
            scale = tl.load(scales + done // CHUNK * whole_tiles(a_rows) + tl.arange(0, TILE))[:, None]
        a_high, a_low = _read(a, a_pitch, length - done, A_DOWN, 1, SPLIT)
        b_high, b_low = _read(b, b_pitch, length - done, B_DOWN, 0, SPLIT)
        # Triton folds this sum into a lone product, which is right for the lower precisions, but not into a chain.
        part = product(a_high, a_low, b_high, b_low, SPLIT)
        total += part if scales is None else part * scale
        a, b = a + a_step, b + b_step
    return total


@triton.jit
def _any_counts(norms: tl.tensor, order: tl.tensor, slots: tl.tensor, top: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether one of so many slots from `top` on has a ket that counts."""
    local = tl.arange(0, TILE)
    unsorted = tl.max((tl.load(norms + top + local, local < count, 0.0) != 0).to(tl.int32)) != 0
    return tl.where(slots > 0, top < slots_in_use(order, slots, slots), unsorted)


@kernel
def measure_kets_fwd_kernel(
    kets: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    coefficients: tl.tensor,
    amplitudes: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    slots: tl.int64,
    rows: tl.int64,
    group: tl.int64,
    stride: tl.int64,
    straddles: tl.int64,
    width: tl.tensor,
    pitch: tl.tensor,
    PARTS: tl.constexpr,
    CLAMP: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Each tile takes `stride` kets and sums c · |⟨v|ψ⟩|² over each group of them that it meets."""
    operators, across = width // PARTS, tl.cdiv(width, TILE)
    tile, left = _place(tl.program_id(0), tl.num_programs(0) // across, across)
    top, left = tile * stride, left * TILE
    count = tl.minimum(stride, rows - top).to(tl.int32)
    local = tl.arange(0, TILE)
    length = tl.where(_any_counts(norms, order, slots, top, count), pitch, 0)
    total = _multiply(
        kets, order, slots, rows, pitch, top, vectors, width, pitch, left, None, 0, length, False, False, DEPTH, SPLIT
    )
    total *= UNIT_INVERSE * UNIT_INVERSE
    ket = ket_at(order, slots, top + local)
    if amplitudes is not None:
        scatter(amplitudes, ket, local < tl.where(length > 0, count, 0), left, width, total)
    if PARTS == 2:
        x, y = parts(total)
        squares = x * x + y * y
    else:
        squares = total * total
    if coefficients is not None:
        squares *= tl.load(coefficients + ket, local < count, 0.0)[:, None]
    if group == 1:
        scatter(out, ket, local < count, left // PARTS, operators, clamped(squares) if CLAMP else squares)
    else:
        column = left // PARTS + tl.arange(0, TILE // PARTS)
        first, end = tl.full((), 0, tl.int32), tl.minimum(slots_in_use(order, slots, rows) - top, count).to(tl.int32)
        while first < end:
            owner = ket_at(order, slots, top + first) // group
            last = tl.minimum(first_slot(order, slots, owner + 1, group) - top, count).to(tl.int32)
            sums = tl.sum(tl.where(((local >= first) & (local < last))[:, None], squares, 0.0), 0)
            tl.store(
                out + (owner + tile * straddles) * operators + column,
                clamped(sums) if CLAMP else sums,
                column < operators,
            )
            first = last


@kernel
def measure_kets_bwd_kernel(
    norms: tl.tensor,
    by_ket: tl.tensor,
    ket_scales: tl.tensor,
    vectors: tl.tensor,
    by_operator: tl.tensor,
    operator_scales: tl.tensor,
    kets: tl.tensor,
    images: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    slots: tl.int64,
    rows: tl.int64,
    terms: tl.int64,
    width: tl.tensor,
    pitch: tl.tensor,
    columns: tl.tensor,
    unit_pitch: tl.tensor,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Both backward products. The first programs fill `out` with the vectors' gradient, in `terms` partial sums.

    The others fill `images`, from which the kets' gradient follows.
    """
    across, local = tl.cdiv(columns, TILE), tl.arange(0, TILE)
    tiles = tl.cdiv(width, TILE) * across
    later = tl.program_id(0) - terms.to(tl.int32) * tiles
    if later < 0:
        if out is not None:
            term = (tl.program_id(0) // tiles).to(tl.int64)
            down, left = _place(tl.program_id(0) % tiles, tiles // across, across)
            top, left = down * TILE, left * TILE
            end = slots_in_use(order, slots, rows)
            span = tl.cdiv(end, terms * CHUNK) * CHUNK
            length = tl.minimum(span, end - term * span).to(tl.int32)
            total = _multiply(
                by_operator,
                None,
                0,
                width,
                pitch,
                top,
                kets,
                rows,
                unit_pitch,
                left,
                operator_scales,
                term * span,
                length,
                True,
                True,
                DEPTH,
                SPLIT,
            )
            scatter(out, term * width + top + local, top + local < width, left, columns, total)
    elif images is not None:
        down, left = _place(later, tl.cdiv(rows, TILE).to(tl.int32), across)
        top, left = down * TILE, left * TILE
        count = tl.minimum(rows - top, TILE).to(tl.int32)
        length = tl.where(_any_counts(norms, order, slots, top, count), width, 0)
        total = _multiply(
            by_ket,
            None,
            0,
            rows,
            pitch,
            top,
            vectors,
            width,
            unit_pitch,
            left,
            ket_scales,
            0,
            length,
            False,
            True,
            DEPTH,
            SPLIT,
        )
        scatter(images, ket_at(order, slots, top + local), local < count, left, columns, total)


def _depth_and_options(planes: Tensor) -> tuple[int, bool, Options]:
    split = planes.shape[1] == 2
    return 64 if limits(planes.device).hopper or not split else 32, split, _OPTIONS


def born_rule(
    kets: Tensor,
    vectors: Tensor,
    norms: Tensor,
    coefficients: Tensor | None,
    tokens: int,
    clamp: bool,
    amplitudes: Tensor | None,
    result: Tensor,
    vector_parts: int,
) -> None:
    """Fill the result with Σ_l c_l |⟨v_g|ψ_l⟩|², from the planes of unit kets and unit vectors, doubled if complex."""
    rows, _, pitch = kets.shape
    width = vectors.shape[0]
    operators, batch, size = width // vector_parts, rows // tokens, TILE.value
    across = cdiv(width, size)
    crowded = cdiv(rows, size) * across > limits(kets.device).processors
    order = compact(norms, batch, tokens, width * pitch)
    whole = 0 if order.slots else size // tokens * tokens
    if tokens == 1 or (tokens < 8 and crowded):  # so many sums in a tile would take longer than its product
        group, stride, straddles, sums = 1, size, 0, rows
    elif whole >= 120 or (whole and not crowded):
        group, stride, straddles, sums = tokens, whole, 0, batch
    else:
        group, stride, straddles, sums = tokens, size, 1, batch + cdiv(rows, size)
    partial = result if sums == batch else floats(kets, sums, operators)
    depth, split, options = _depth_and_options(kets)
    sizes = *order, rows, group, stride, straddles, width, pitch, vector_parts, clamp, depth, split
    tensors = kets, vectors, norms, coefficients, amplitudes, partial
    if launch(measure_kets_fwd_kernel, cdiv(rows, stride) * across, options, *tensors, *sizes) or partial is not result:
        sum_partials(
            partial, result, batch, tokens, operators, size if straddles else 1, clamp, order if straddles else None
        )


def backward_products(
    to_kets: Product,
    to_vectors: Product,
    norms: Tensor,
    order: Order,
    width: int,
    columns: int,
    images: Tensor | None,
) -> Tensor | None:
    """Both backward products. Fill `images`, `[kets, columns]`, and return the vectors' gradient in terms."""
    weighed, _, units = to_vectors if images is None else to_kets
    assert weighed is not None and units is not None
    rows, _, pitch = weighed.shape
    across, terms, out = cdiv(columns, TILE.value), 0, None
    tiles = cdiv(width, TILE.value) * across
    if to_vectors.weighed is not None:
        chunks = cdiv(rows, CHUNK.value)
        terms = min(limits(norms.device).processors // tiles, chunks // 4, max(FEW_TERMS, chunks // _MOST_CHUNKS))
        terms = max(terms, cdiv(rows, _LONGEST_SPAN))
        out = floats(norms, terms, width, columns)
    programs = terms * tiles + (0 if images is None else cdiv(rows, TILE.value) * across)
    depth, split, options = _depth_and_options(weighed)
    sizes = *order, rows, terms, width, pitch, columns, units.shape[2], depth, split
    launch(measure_kets_bwd_kernel, programs, options, norms, *to_kets, *to_vectors, images, out, *sizes)
    return None if out is None else few_terms(out)
