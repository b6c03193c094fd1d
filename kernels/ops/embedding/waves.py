"""Kets from the rows of tables, whose phases advance with the position."""

from typing import Any

import triton
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.common.numerics import cos_and_sin
from qlayers.kernels.common.tiles import (
    load,
    load_complex,
    load_lifted,
    locate,
    program,
    store,
    store_complex,
)
from qlayers.kernels.kets.embedding_bwd import fill_keys, sort_by_row


@triton.jit
def _rotation(frequency: tl.tensor, phase: tl.tensor, position: tl.tensor) -> Any:
    """Whole turns leave the product in double precision, so a late position is as accurate as an early one."""
    turns = (
        frequency.to(tl.float64) * (position.to(tl.float64) * tl.full((1,), 0.15915494309189535, tl.float64))[:, None]
    )
    return cos_and_sin((turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586 + phase)


@kernel
def waves_kernel(
    amplitude: tl.tensor,
    phase: tl.tensor,
    frequency: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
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
    speed, offset = load(frequency, row, live, start, dim, BLOCK), load(phase, row, live, start, dim, BLOCK)
    cos, sin = _rotation(speed, offset, tl.load(positions + token, live, 0))
    store_complex(kets, token, token < tokens, start, dim, x * cos, x * sin)


@kernel
def wave_tables_kernel(
    amplitude: tl.tensor,
    phase: tl.tensor,
    frequency: tl.tensor,
    positions: tl.tensor,
    upstream: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out_amplitude: tl.tensor,
    out_phase: tl.tensor,
    out_frequency: tl.tensor,
    blocks: tl.int64,
    dim: tl.tensor,
    SHORTEST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block of one row sums over that row's tokens, several at a time and in a fixed order."""
    first, last = tl.load(bounds + program() // blocks), tl.load(bounds + program() // blocks + 1)
    start, one = tl.program_id(0) % tl.cdiv(dim, BLOCK) * BLOCK, tl.arange(0, 1).to(tl.int64)
    row, inside = program() // blocks + one, one == 0
    zeros = tl.full((1, BLOCK), 0, tl.float32)
    of_amplitude, of_phase, of_frequency = zeros, zeros, zeros
    if last > first:
        speed, offset = load(frequency, row, inside, start, dim, BLOCK), load(phase, row, inside, start, dim, BLOCK)
        along = tl.full((ROWS, BLOCK), 0, tl.float32)
        across, late = along, along
        for top in range(first, last, ROWS):
            live = top + tl.arange(0, ROWS) < last
            token = tl.load(order + top + tl.arange(0, ROWS), live, 0)
            position = tl.load(positions + token, live, 0)
            cos, sin = _rotation(speed, offset, position)
            x, y = load_complex(upstream, token, live, start, dim, BLOCK)
            turned = y * cos - x * sin
            along += x * cos + y * sin
            across += turned
            late += turned * position.to(tl.float32)[:, None]
        length = load_lifted(amplitude, row, inside, start, dim, SHORTEST, BLOCK)
        of_amplitude = tl.sum(along, 0)[None, :]
        of_phase, of_frequency = length * tl.sum(across, 0)[None, :], length * tl.sum(late, 0)[None, :]
    if out_amplitude is not None:
        store(out_amplitude, row, inside, start, dim, of_amplitude)
    if out_phase is not None:
        store(out_phase, row, inside, start, dim, of_phase)
    if out_frequency is not None:
        store(out_frequency, row, inside, start, dim, of_frequency)


def forward(call: Call) -> None:
    block = fitted(call.dim, 512)
    rows = 512 // block
    tensors = call.amplitude, call.phase, call.frequency, call.ids, call.positions, call.mask, call.result
    programs = cdiv(call.batch, rows) * cdiv(call.dim, block)
    launch(waves_kernel, programs, Options(), *tensors, call.batch, call.rows, call.dim, call.shortest, rows, block)


def backward(call: Call) -> None:
    _, order, bounds = sort_by_row(fill_keys(call.ids, call.mask, None, call.batch, call.rows), call.rows)
    block = fitted(call.dim, 128)
    blocks = cdiv(call.dim, block)
    tensors = call.amplitude, call.phase, call.frequency, call.positions, call.result_gradient, order, bounds
    gradients = call.amplitude_gradient, call.phase_gradient, call.frequency_gradient
    sizes = blocks, call.dim, call.shortest, 512 // block, block
    launch(wave_tables_kernel, call.rows * blocks, Options(maxnreg=168), *tensors, *gradients, *sizes)
