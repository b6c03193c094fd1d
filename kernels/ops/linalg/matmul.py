"""A batch of matrix products in plain float32.

cuBLAS takes the large ones. The kernel takes those that cost less than a call of cuBLAS costs the host, and those that
mix real and complex numbers, which cuBLAS would first have to copy.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch, limits, parts_of
from qlayers.kernels.common.numerics import add_product
from qlayers.kernels.common.tiles import gather_numbers, program, scatter_numbers
from qlayers.ops.linalg.matmul import as_matrices
from qlayers.ops.tensor.einsum import terms_of

_SMALL, _LARGE, _DEPTH = tl.constexpr(16), tl.constexpr(32), tl.constexpr(16)  # one compiled kernel holds both tiles
_MOST_WORK = 2**21  # multiply-adds of each processor, or about twenty microseconds
_SHORTEST_SPAN = 512
_OPTIONS = Options(maxnreg=255)


class Factor(NamedTuple):
    """The memory layout of an operand. It also describes the result, with the columns in place of the summed axis."""

    batch_axis: int  # 0 or 1, or −1 if the batch shares it
    summed_last: bool
    sign: int  # of its imaginary parts
    parts: int


@triton.jit
def _places(matrix: tl.tensor, batch: tl.tensor, free: tl.tuple, summed: tl.tuple, FACTOR: tl.constexpr) -> tl.tensor:
    """`free` and `summed` each hold the positions along an axis, and its length."""
    if FACTOR.summed_last:
        outer, outers = free
        inner, inners = summed
    else:
        outer, outers = summed
        inner, inners = free
    if FACTOR.batch_axis == 0:
        outer = matrix * outers + outer
    elif FACTOR.batch_axis == 1:
        outer = outer * batch + matrix
    return outer * inners + inner


@triton.jit
def _multiply_tile(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    terms: tl.tensor,
    span: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    RESULT: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, SIDE), tl.cdiv(columns, SIDE)
    target = program() // across // down
    matrix, begin = target % batch, target // batch * span
    row = (program() // across % down * SIDE + tl.arange(0, SIDE))[:, None]
    column = (program() % across * SIDE + tl.arange(0, SIDE))[None, :]
    re, im = tl.full((SIDE, SIDE), 0, tl.float32), tl.full((SIDE, SIDE), 0, tl.float32)
    end = tl.minimum(begin + span, terms)
    for start in range(begin, end, _DEPTH):
        term = start + tl.arange(0, _DEPTH).to(tl.int64)
        places = _places(matrix, batch, (row, rows), (term[None, :], terms), FIRST)
        x, y = gather_numbers(first, places, (row < rows) & (term < end)[None, :], FIRST.parts)
        places = _places(matrix, batch, (column, columns), (term[:, None], terms), SECOND)
        u, v = gather_numbers(second, places, (column < columns) & (term < end)[:, None], SECOND.parts)
        re, im = add_product(re, im, x, y * FIRST.sign, u, v * SECOND.sign, FIRST.parts, SECOND.parts)
    places = (target - matrix) * rows * columns + _places(matrix, batch, (row, rows), (column, columns), RESULT)
    scatter_numbers(out, places, (row < rows) & (column < columns), re, im, RESULT.parts)


@kernel
def matmul_fwd_kernel(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    rows: tl.int64,
    columns: tl.int64,
    terms: tl.int64,
    span: tl.int64,
    side: tl.int64,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """Each `span` of terms is summed into its own copy of the result."""
    if side == _SMALL:
        _multiply_tile(first, second, out, batch, rows, columns, terms, span, FIRST, SECOND, RESULT, _SMALL)
    else:
        _multiply_tile(first, second, out, batch, rows, columns, terms, span, FIRST, SECOND, RESULT, _LARGE)


@functools.cache
def _factors(equation: str, *parts: int) -> list[Factor]:
    pairs = zip(terms_of(equation), "ddc", parts, strict=True)
    return [Factor(x.find("a"), x.rstrip("*").endswith(last), 1 - 2 * ("*" in x), own) for x, last, own in pairs]


def forward(call: Call) -> None:
    (batch, rows, columns, terms), result = call.sizes, call.result
    first, second, out = _factors(call.equation, parts_of(call.first), parts_of(call.second), parts_of(result))
    side = _SMALL.value if min(rows, columns) <= _SMALL.value else _LARGE.value
    tiles, processors = batch * cdiv(rows, side) * cdiv(columns, side), limits(result.device).processors
    if not tiles:
        return
    shares = 1
    if cdiv(tiles, processors) * side * side * terms * first.parts * second.parts > _MOST_WORK:
        if first.parts == second.parts == out.parts:
            tensors = call.first, call.second, result
            left, right, target = map(as_matrices, tensors, terms_of(call.equation), ("bd", "dc", "bc"))
            torch.bmm(left.expand(batch, -1, -1), right.expand(batch, -1, -1), out=target)
            return
        shares = max(min(2 * processors // tiles, terms // _SHORTEST_SPAN), 1)
    partial = result if shares == 1 else result.new_empty(shares, *result.shape)
    sizes = batch, rows, columns, terms, cdiv(terms, shares), side, first, second, out
    launch(matmul_fwd_kernel, shares * tiles, _OPTIONS, call.first, call.second, partial, *sizes)
    if shares > 1:
        torch.sum(partial, 0, out=result)
