"""A product of one or two tensors, summed over some axes. Each equation compiles once, for axes of any sizes."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch, limits, parts_of
from qlayers.kernels.common.numerics import multiply
from qlayers.kernels.common.tiles import gather_numbers, program, scatter_numbers
from qlayers.ops.tensor.einsum import LETTERS, einsum, terms_of

_MOST_AXES = 8
_TILE = tl.constexpr(512)
# So many terms of a sum lie side by side in a tile. One compiled kernel holds all three tiles.
_FEW, _SOME, _MANY = tl.constexpr(4), tl.constexpr(32), _TILE
_LONG_WALK = 32  # steps of one program, past which it pays to cut a sum into spans
# A fused multiply-add would leave an imaginary part in x conj(x).
_OPTIONS = Options(enable_fp_fusion=False, maxnreg=168)


class Layout(NamedTuple):
    """An equation with its axes numbered: first those of the result, and then those that are summed."""

    kept: int
    axes: int
    first: tuple[int, ...]
    second: tuple[int, ...]
    twins: tuple[int, ...]  # for each axis of the result, the first with its letter; they differ on a diagonal
    signs: tuple[int, int]  # of the operands' imaginary parts
    parts: tuple[int, int, int]  # of the numbers of the operands and of the result
    sums_innermost: bool  # whether the last axis of the operand with the most axes is summed


@triton.jit
def _product(sizes: tl.tuple, BEGIN: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    product = tl.full((), 1, tl.int64)
    for axis in tl.static_range(BEGIN, END):
        product *= sizes[axis]
    return product


@triton.jit
def _coordinate(
    index: tl.tensor, sizes: tl.tuple, AXIS: tl.constexpr, BEGIN: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    """Along one of the axes from `BEGIN` to `END`, through which the index counts."""
    quotient = index // _product(sizes, AXIS + 1, END)
    return quotient if AXIS == BEGIN else quotient % sizes[AXIS]


@triton.jit
def _offsets(
    index: tl.tensor, sizes: tl.tuple, TERM: tl.constexpr, BEGIN: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    """How far those axes move an operand with the axes `TERM`."""
    offset = index * 0
    for place in tl.static_range(len(TERM)):
        offset *= sizes[TERM[place]]
        if TERM[place] >= BEGIN and TERM[place] < END:
            offset += _coordinate(index, sizes, TERM[place], BEGIN, END)
    return offset


@triton.jit
def _sum_tile(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    sizes: tl.tuple,
    span: tl.tensor,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    KEPT: tl.constexpr = LAYOUT.kept
    FIRST: tl.constexpr = LAYOUT.first
    SECOND: tl.constexpr = LAYOUT.second
    # Neighbouring threads take the last axis of a tile, so it should be the one along which memory is contiguous.
    SUMMED: tl.constexpr = 1 if LAYOUT.sums_innermost else 0
    count, terms = _product(sizes, 0, KEPT), _product(sizes, KEPT, LAYOUT.axes)
    tiles = tl.cdiv(count, _TILE // TERMS)
    share = program() // tiles
    index = tl.expand_dims(program() % tiles * (_TILE // TERMS) + tl.arange(0, _TILE // TERMS), SUMMED)
    live = index < count
    for axis in tl.static_range(KEPT):
        if LAYOUT.twins[axis] != axis:
            twin = _coordinate(index, sizes, LAYOUT.twins[axis], 0, KEPT)
            live = live & (_coordinate(index, sizes, axis, 0, KEPT) == twin)
    first_row, second_row = (
        _offsets(index, sizes, FIRST, 0, KEPT),
        _offsets(index, sizes, SECOND, 0, KEPT),
    )
    local = tl.expand_dims(tl.arange(0, TERMS).to(tl.int64), 1 - SUMMED)
    WHOLE: tl.constexpr = second is None and first.dtype.element_ty != tl.float32
    re = (index * 0 + local * 0).to(tl.int64 if WHOLE else tl.float32)
    im = re
    end = tl.minimum((share + 1) * span, terms)
    for start in range(share * span, end, TERMS):
        term = start + local
        inside = live & (term < end)
        places = first_row + _offsets(term, sizes, FIRST, KEPT, LAYOUT.axes)
        x, y = gather_numbers(first, places, inside, LAYOUT.parts[0])
        x, y = x.to(re.dtype), (y * LAYOUT.signs[0]).to(re.dtype)
        if second is not None:
            places = second_row + _offsets(term, sizes, SECOND, KEPT, LAYOUT.axes)
            u, v = gather_numbers(second, places, inside, LAYOUT.parts[1])
            x, y = multiply(x, y, u, v * LAYOUT.signs[1], LAYOUT.parts[0], LAYOUT.parts[1])
        re, im = re + x, im + y
    re, im = tl.sum(re, SUMMED, keep_dims=True), tl.sum(im, SUMMED, keep_dims=True)
    if scale is not None:
        re, im = re * scale, im * scale
    if out.dtype.element_ty == tl.int1:
        re = re != 0
    scatter_numbers(out, share * count + index, index < count, re, im, LAYOUT.parts[2])


@kernel
def einsum_fwd_kernel(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    a: tl.int64,
    b: tl.int64,
    c: tl.int64,
    d: tl.int64,
    e: tl.int64,
    f: tl.int64,
    g: tl.int64,
    h: tl.int64,
    abreast: tl.int64,
    span: tl.int64,
    scale: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """The letters are the sizes of the axes. Each `span` of terms is summed into its own copy of the result."""
    sizes = a, b, c, d, e, f, g, h
    if LAYOUT.kept == LAYOUT.axes:
        _sum_tile(first, second, out, sizes, 1, scale, LAYOUT, 1)
    elif abreast == _FEW:
        _sum_tile(first, second, out, sizes, span, scale, LAYOUT, _FEW)
    elif abreast == _SOME:
        _sum_tile(first, second, out, sizes, span, scale, LAYOUT, _SOME)
    else:
        _sum_tile(first, second, out, sizes, span, scale, LAYOUT, _MANY)


@functools.lru_cache(1024)
def _layout(equation: str, parts: tuple[int, int, int]) -> tuple[Layout, list[int]]:
    """Also return where each axis stands among the call's sizes."""
    *terms, result = terms_of(equation)
    words = [term.rstrip("*") for term in (*terms, "")][:2]
    letters = result + "".join([x for x in dict.fromkeys("".join(words)) if x not in result])
    first, second, twins = [tuple(map(letters.index, word)) for word in (*words, result)]
    signs = 1 - 2 * terms[0].endswith("*"), 1 - 2 * terms[-1].endswith("*")
    sums_innermost = max(words, key=len)[-1:] not in result
    layout = Layout(len(result), len(letters), first, second, twins, signs, parts, sums_innermost)
    return layout, [LETTERS.index(x) for x in letters]


def _abreast(layout: Layout, count: int, terms: int) -> int:
    if layout.kept == layout.axes:
        return 1
    if terms <= 4 * _FEW.value:
        return _FEW.value
    return _MANY.value if terms >= _MANY.value and (layout.sums_innermost or count < 4) else _SOME.value


def forward(call: Call) -> None:
    first, second, result = call.first, call.second, call.result
    layout, places = _layout(
        call.equation, (parts_of(first), 1 if second is None else parts_of(second), parts_of(result))
    )
    if layout.axes > _MOST_AXES:
        result.copy_(einsum(first, second, call.equation, call.sizes, call.scale, call.dtype))
        return
    sizes = [call.sizes[place] for place in places]
    count, terms = math.prod(sizes[: layout.kept]), math.prod(sizes[layout.kept :])
    if not count:
        return
    abreast = _abreast(layout, count, terms)
    tiles, steps, shares = cdiv(count, _TILE.value // abreast), cdiv(terms, abreast), 1
    if steps > _LONG_WALK and (result.is_floating_point() or result.is_complex()):
        shares = max(min(4 * limits(result.device).processors // tiles, cdiv(steps, _LONG_WALK // 4)), 1)
    partial = result if shares == 1 else result.new_empty(shares, *result.shape)
    lengths = *sizes, *[1] * (_MOST_AXES - layout.axes), abreast, cdiv(steps, shares) * abreast
    scale = None if call.scale == 1 else float(call.scale)
    launch(einsum_fwd_kernel, shares * tiles, _OPTIONS, first, second, partial, *lengths, scale, layout)
    if shares > 1:
        torch.sum(partial, 0, out=result)
