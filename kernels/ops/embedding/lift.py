"""Lengthen short rows."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import cdiv, kernel, launch, row_tile
from qlayers.kernels.common.numerics import lifted
from qlayers.kernels.common.tiles import load, program, squares_of_rows, store


@kernel
def lift_kernel(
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
        tile = lifted(load(matrix, row, row < rows, start, dim, BLOCK), exponent, squares, SHORTEST)
        store(out, row, row < rows, start, dim, tile)


def forward(call: Call) -> None:
    rows, block, options = row_tile(call.dim)
    sizes = call.batch, call.dim, call.shortest, rows, block
    launch(lift_kernel, cdiv(call.batch, rows), options, call.rows, call.result, *sizes)
