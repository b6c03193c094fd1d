"""Kets from amplitudes and phases, which may be rows of tables."""

import triton.language as tl
from torch import Tensor

from qlayers.backends.operations import Operands, Sizes
from qlayers.kernels.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.numerics import cos_and_sin
from qlayers.kernels.tiles import load, locate, program, store_complex


@kernel
def polar_kernel(
    amplitude: tl.tensor,
    phase: tl.tensor,
    ids: tl.tensor,
    mask: tl.tensor,
    kets: tl.tensor,
    tokens: tl.int64,
    table_rows: tl.int64,
    dim: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(dim, BLOCK)
    token = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    row, live = locate(ids, mask, token, token < tokens, table_rows)
    x = load(amplitude, row, live, start, dim, BLOCK)
    if phase is None:
        y = tl.full(x.shape, 0, tl.float32)
    else:
        cos, sin = cos_and_sin(load(phase, row, live, start, dim, BLOCK))
        x, y = x * cos, x * sin
    store_complex(kets, token, token < tokens, start, dim, x, y)


def polar(operands: Operands, sizes: Sizes, kets: Tensor) -> None:
    block = fitted(sizes.dim, 256)
    rows = 1024 // block
    programs = cdiv(sizes.batch, rows) * cdiv(sizes.dim, block)
    tensors = operands.state, operands.second, operands.ids, operands.mask, kets
    launch(polar_kernel, programs, Options(), *tensors, sizes.batch, sizes.rows, sizes.dim, rows, block)
