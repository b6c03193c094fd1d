"""Products unit(x) ⊗ unit(y) as an operand of `matmul`, and the adjoint."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.numerics import UNIT_SCALE, reciprocal
from qlayers.kernels.pack import empty_planes
from qlayers.kernels.tiles import alternate_columns, load_complex, program, store_complex, store_halves


@triton.jit
def _entries(
    kets: tl.tensor,
    norms: tl.tensor,
    row: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    dim: tl.tensor,
    live: tl.tensor,
) -> Any:
    pointers = kets + 2 * ((row * dim)[:, None] + index[None, :])
    inverse = reciprocal(tl.load(norms + row, live, 0.0))[:, None]
    return tl.load(pointers, inside, 0.0) * inverse, tl.load(pointers + 1, inside, 0.0) * inverse


@kernel
def kronecker_kernel(
    first: tl.tensor,
    second: tl.tensor,
    first_norms: tl.tensor,
    second_norms: tl.tensor,
    planes: tl.tensor,
    rows: tl.int64,
    dim: tl.tensor,
    second_dim: tl.tensor,
    pitch: tl.tensor,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(pitch, 2 * BLOCK)
    row = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    column = start + tl.arange(0, BLOCK)
    live = row < rows
    inside = live[:, None] & (column < dim * second_dim)[None, :]
    a, b = _entries(first, first_norms, row, column // second_dim, inside, dim, live)
    x, y = _entries(second, second_norms, row, column % second_dim, inside, second_dim, live)
    # The padding must be zero even where a norm is NaN.
    real, imaginary = tl.where(inside, a * x - b * y, 0.0), tl.where(inside, a * y + b * x, 0.0)
    store_halves(planes, row, live, 2 * start, pitch, alternate_columns(real, imaginary) * UNIT_SCALE, SPLIT)


@kernel
def contract_kernel(
    joint: tl.tensor,
    other: tl.tensor,
    other_norms: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    dim: tl.tensor,
    second_dim: tl.tensor,
    KEEP_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Contract one axis of each `[dim, second_dim]` matrix with the conjugate of the other factor."""
    KEPT: tl.constexpr = HEIGHT if KEEP_FIRST else WIDTH
    SUMMED: tl.constexpr = WIDTH if KEEP_FIRST else HEIGHT
    kept_dim, summed_dim = dim if KEEP_FIRST else second_dim, second_dim if KEEP_FIRST else dim
    blocks = tl.cdiv(kept_dim, KEPT)
    row = program() // blocks * ROWS + tl.arange(0, ROWS)
    kept = tl.program_id(0) % blocks * KEPT
    live = row < rows
    inverse = reciprocal(tl.load(other_norms + row, live, 0.0))[:, None]
    real = tl.full((ROWS, HEIGHT, WIDTH), 0, tl.float32)
    imaginary = tl.full((ROWS, HEIGHT, WIDTH), 0, tl.float32)
    for summed in range(0, summed_dim, SUMMED):
        i = (kept if KEEP_FIRST else summed) + tl.arange(0, HEIGHT)
        line = tl.reshape(row[:, None] * dim + i[None, :], (ROWS * HEIGHT,))
        inside = tl.reshape(live[:, None] & (i < dim)[None, :], (ROWS * HEIGHT,))
        a, b = load_complex(joint, line, inside, summed if KEEP_FIRST else kept, second_dim, WIDTH)
        a, b = tl.reshape(a, (ROWS, HEIGHT, WIDTH)), tl.reshape(b, (ROWS, HEIGHT, WIDTH))
        x, y = load_complex(other, row, live, summed, summed_dim, SUMMED)
        x, y = tl.expand_dims(x * inverse, 1 if KEEP_FIRST else 2), tl.expand_dims(y * inverse, 1 if KEEP_FIRST else 2)
        real, imaginary = real + (a * x + b * y), imaginary + (b * x - a * y)
    AXIS: tl.constexpr = 2 if KEEP_FIRST else 1
    store_complex(out, row, live, kept, kept_dim, tl.sum(real, AXIS), tl.sum(imaginary, AXIS))


def kronecker(factors: tuple[Tensor, Tensor], norms: tuple[Tensor, Tensor], rows: int, split: bool) -> Tensor:
    dim, second_dim = factors[0].shape[-1], factors[1].shape[-1]
    planes = empty_planes(factors[0], rows, 2 * dim * second_dim, split)
    pitch = planes.shape[2]
    block = fitted(pitch // 2, 256)
    programs = cdiv(rows, 1024 // block) * cdiv(pitch, 2 * block)
    sizes = rows, dim, second_dim, pitch, split, 1024 // block, block
    launch(kronecker_kernel, programs, Options(), *factors, *norms, planes, *sizes)
    return planes


def contract(
    joint: Tensor, factors: tuple[Tensor, Tensor], norms: tuple[Tensor, Tensor], rows: int, kept: int, out: Tensor
) -> None:
    """Fill `out` with the gradient of unit factor number `kept`, given that of the product."""
    dims = factors[0].shape[-1], factors[1].shape[-1]
    height, width = fitted(dims[0], 32), fitted(dims[1], 32)
    tile_rows = 1024 // (height * width)
    programs = cdiv(rows, tile_rows) * cdiv(dims[kept], (height, width)[kept])
    sizes = rows, *dims, kept == 0, tile_rows, height, width
    options = Options(maxnreg=128)  # left to choose, the assembler may spill
    launch(contract_kernel, programs, options, joint, factors[1 - kept], norms[1 - kept], out, *sizes)
