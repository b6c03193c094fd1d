"""Copy rows, and scale the gradients of the short ones."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import cdiv, kernel, launch, row_tile
from qlayers.kernels.common.numerics import LENGTH_FLOOR, damping, lifted
from qlayers.kernels.common.tiles import load, program, squares_of_rows, store


@kernel
def damp_short_rows_fwd_kernel(
    matrix: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    dim: tl.tensor,
    SHORTEST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program() * ROWS + tl.arange(0, ROWS)
    exponent, squares = squares_of_rows(matrix, row, row < rows, dim, BLOCK)
    for start in range(0, dim, BLOCK):
        tile = load(matrix, row, row < rows, start, dim, BLOCK)
        if SHORTEST > 0:
            tile = lifted(tile, exponent, squares, LENGTH_FLOOR)
        store(out, row, row < rows, start, dim, tile)


@kernel
def damp_short_rows_bwd_kernel(
    matrix: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    dim: tl.tensor,
    SHORTEST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program() * ROWS + tl.arange(0, ROWS)
    exponent, squares = squares_of_rows(matrix, row, row < rows, dim, BLOCK)
    for start in range(0, dim, BLOCK):
        tile = load(upstream, row, row < rows, start, dim, BLOCK)
        if SHORTEST > 0:
            tile *= damping(exponent, squares, SHORTEST)[:, None]
        store(out, row, row < rows, start, dim, tile)


def forward(call: Call) -> None:
    rows, block, options = row_tile(call.dim)
    sizes = call.batch, call.dim, call.shortest, rows, block
    launch(damp_short_rows_fwd_kernel, cdiv(call.batch, rows), options, call.rows, call.result, *sizes)


def backward(call: Call) -> None:
    rows, block, options = row_tile(call.dim)
    tensors = call.rows, call.result_gradient, call.rows_gradient
    sizes = call.batch, call.dim, call.shortest, rows, block
    launch(damp_short_rows_bwd_kernel, cdiv(call.batch, rows), options, *tensors, *sizes)
