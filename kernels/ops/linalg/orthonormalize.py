"""Q and R⁻† by two rounds of Cholesky QR in double precision. No step looks at a value, so none waits for the device.

The columns are scaled to length one. A nudge below float32's rounding then leaves no matrix singular, and a shift of
the Gram matrix lets the first round succeed on what is left. The second round is accurate.

The work is done on one tall matrix. Its first rows add the shift to the Gram matrix, the columns follow, and its last
rows become R⁻¹ by undergoing whatever the columns do.
"""

import torch
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.numerics import cos_and_sin
from qlayers.kernels.common.tiles import gather_numbers, program, scatter_numbers

_ROWS, _COLUMNS = tl.constexpr(128), tl.constexpr(4)
_OPTIONS = Options(enable_fp_fusion=False, maxnreg=168)


@kernel
def orthonormalize_prologue_kernel(matrix: tl.tensor, tall: tl.tensor, rows: tl.int64, dim: tl.int64) -> None:
    column, local = (program() * _COLUMNS + tl.arange(0, _COLUMNS))[None, :], tl.arange(0, _ROWS).to(tl.int64)[:, None]
    squares = tl.full((_ROWS, _COLUMNS), 0, tl.float64)
    for top in range(0, rows, _ROWS):
        x, y = gather_numbers(matrix, (top + local) * dim + column, (top + local < rows) & (column < dim))
        squares += x.to(tl.float64) * x.to(tl.float64) + y.to(tl.float64) * y.to(tl.float64)
    length = tl.sqrt(tl.sum(squares, 0, keep_dims=True))
    inverse = 1.0 / tl.where(length == 0, 1.0, length)
    nudge, shift = 1e-8 / tl.sqrt(rows.to(tl.float64)), 1e-7 * tl.sqrt(dim.to(tl.float64))
    for top in range(-dim, rows + dim, _ROWS):
        row = top + local
        places, inside = row * dim + column, (row >= 0) & (row < rows) & (column < dim)
        x, y = gather_numbers(matrix, places, inside)
        scattered = cos_and_sin((places * places % 16777213).to(tl.float32))[0]
        re = tl.where(inside, x.to(tl.float64) * inverse + scattered.to(tl.float64) * nudge, 0.0)
        re = tl.where(row + dim == column, shift, tl.where(row - rows == column, inverse, re))
        im = tl.where(inside, y.to(tl.float64) * inverse, 0.0)
        scatter_numbers(tall, places + dim * dim, (row < rows + dim) & (column < dim), re, im)


@kernel
def orthonormalize_epilogue_kernel(
    tall: tl.tensor,
    out: tl.tensor,
    inverse: tl.tensor,
    rows: tl.int64,
    dim: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
) -> None:
    blocks = tl.cdiv(dim, _COLUMNS)
    row = (program() // blocks * _ROWS + tl.arange(0, _ROWS))[:, None]
    column = (program() % blocks * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    inside = (row < rows + dim) & (column < dim)
    re, im = gather_numbers(tall, row * row_stride + column * column_stride, inside)
    re, im = re.to(tl.float32), im.to(tl.float32)
    scatter_numbers(out, row * dim + column, inside & (row < rows), re, im)
    if inverse is not None:
        scatter_numbers(inverse, column * dim + row - rows, inside & (row >= rows), re, -im)


def forward(call: Call) -> None:
    rows, dim, blocks = call.rows, call.dim, cdiv(call.dim, _COLUMNS.value)
    tall = call.matrix.new_empty(rows + 2 * dim, dim, dtype=torch.complex128)
    launch(orthonormalize_prologue_kernel, blocks, _OPTIONS, call.matrix, tall, rows, dim)
    for shifting in (dim, 0):
        columns = tall[: shifting + rows]
        triangle = torch.linalg.cholesky_ex(columns.mH @ columns, upper=True).L
        tall = torch.linalg.solve_triangular(triangle, tall[shifting:], upper=True, left=False)
    tall = tall.resolve_conj()
    programs = cdiv(rows + dim, _ROWS.value) * blocks
    launch(
        orthonormalize_epilogue_kernel, programs, _OPTIONS, tall, call.result, call.inverse, rows, dim, *tall.stride()
    )
