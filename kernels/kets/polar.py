"""Kets from amplitudes and phases, which may be rows of tables."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.common.numerics import cos_and_sin
from qlayers.kernels.common.tiles import load, load_lifted, locate, program, store_complex
from qlayers.kernels.kets.polar_rows import Table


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
    SHORTEST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(dim, BLOCK)
    token = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    row, live = locate(ids, mask, token, token < tokens, table_rows)
    x = load_lifted(amplitude, row, live, start, dim, SHORTEST, BLOCK)
    if phase is None:
        y = tl.full(x.shape, 0, tl.float32)
    else:
        cos, sin = cos_and_sin(load(phase, row, live, start, dim, BLOCK))
        x, y = x * cos, x * sin
    store_complex(kets, token, token < tokens, start, dim, x, y)


def polar(call: Call, table: Table) -> None:
    block = fitted(call.dim, 1024 if table.shortest else 256)  # each program of a row must measure it whole
    rows = 1024 // block
    programs = cdiv(call.batch, rows) * cdiv(call.dim, block)
    tensors = call.amplitude, call.phase, table.ids, call.mask, call.result
    launch(polar_kernel, programs, Options(), *tensors, call.batch, table.rows, call.dim, table.shortest, rows, block)
