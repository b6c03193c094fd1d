"""Kets from amplitudes and phases, which may be rows of tables."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.common.numerics import cos_and_sin
from qlayers.kernels.common.tiles import load, load_lifted, locate, program, store_complex
from qlayers.kernels.kets.table_rows import Table


@triton.jit
def rotation_at(frequency: tl.tensor, phase: tl.tensor, position: tl.tensor) -> Any:
    """Whole turns leave the product in double precision, so a late position is as accurate as an early one."""
    turns = (
        frequency.to(tl.float64) * (position.to(tl.float64) * tl.full((1,), 0.15915494309189535, tl.float64))[:, None]
    )
    return cos_and_sin((turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586 + phase)


@kernel
def polar_fwd_kernel(
    amplitude: tl.tensor,
    phase: tl.tensor,
    frequency: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    kets: tl.tensor,
    tokens: tl.int64,
    table_rows: tl.int64,
    padding: tl.int64,
    dim: tl.tensor,
    FLOOR: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(dim, BLOCK)
    token = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    row, live = locate(ids, mask, token, token < tokens, table_rows, padding)
    x = load_lifted(amplitude, row, live, start, dim, FLOOR, BLOCK)
    if phase is None:
        y = tl.full(x.shape, 0, tl.float32)
    else:
        angle = load(phase, row, live, start, dim, BLOCK)
        if frequency is None or positions is None:
            cos, sin = cos_and_sin(angle)
        else:
            speed = load(frequency, row, live, start, dim, BLOCK)
            cos, sin = rotation_at(speed, angle, tl.load(positions + token, live, 0))
        x, y = x * cos, x * sin
    store_complex(kets, token, token < tokens, start, dim, x, y)


def polar(call: Call, table: Table, frequency: Tensor | None = None, positions: Tensor | None = None) -> None:
    entries = 1024 if frequency is None else 512  # angles in double precision take more registers
    block = fitted(call.dim, entries if table.floor else 256)  # each program of a row must measure it whole
    rows = entries // block
    programs = cdiv(call.batch, rows) * cdiv(call.dim, block)
    tensors = call.amplitude, call.phase, frequency, table.ids, positions, call.mask, call.result
    sizes = call.batch, table.rows, table.padding, call.dim, table.floor, rows, block
    launch(polar_fwd_kernel, programs, Options(), *tensors, *sizes)
