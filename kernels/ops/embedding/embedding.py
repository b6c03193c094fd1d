"""Kets from the rows of tables, whose phases may advance with the position."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.common.numerics import LENGTH_FLOOR, damping, lifted
from qlayers.kernels.common.tiles import load, load_complex, program, squares_of_rows, store
from qlayers.kernels.kets.embedding_bwd import fill_keys, sort_by_row, table_gradients
from qlayers.kernels.kets.polar import polar, rotation_at
from qlayers.kernels.kets.table_rows import table_of


@kernel
def embedding_frequency_bwd_kernel(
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
    """Each token has its own angle here. A block of one row sums over its tokens in a fixed order."""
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
            cos, sin = rotation_at(speed, offset, position)
            x, y = load_complex(upstream, token, live, start, dim, BLOCK)
            turned = y * cos - x * sin
            along += x * cos + y * sin
            across += turned
            late += turned * position.to(tl.float32)[:, None]
        length, of_amplitude = load(amplitude, row, inside, start, dim, BLOCK), tl.sum(along, 0)[None, :]
        if SHORTEST > 0:
            exponent, squares = squares_of_rows(amplitude, row, inside, dim, BLOCK)
            length = lifted(length, exponent, squares, LENGTH_FLOOR)
            of_amplitude *= damping(exponent, squares, SHORTEST)[:, None]
        of_phase, of_frequency = length * tl.sum(across, 0)[None, :], length * tl.sum(late, 0)[None, :]
    if out_amplitude is not None:
        store(out_amplitude, row, inside, start, dim, of_amplitude)
    if out_phase is not None:
        store(out_phase, row, inside, start, dim, of_phase)
    if out_frequency is not None:
        store(out_frequency, row, inside, start, dim, of_frequency)


def forward(call: Call) -> None:
    polar(call, table_of(call), call.frequency, call.positions)


def backward(call: Call) -> None:
    if call.frequency is None or call.positions is None:
        if call.frequency_gradient is not None:
            call.frequency_gradient.zero_()
        table_gradients(call, 1, None, call.result_gradient, None)
        return
    _, order, bounds = sort_by_row(fill_keys(call.ids, call.mask, None, call.batch, call.rows, call.padding), call.rows)
    block = fitted(call.dim, 128)
    blocks = cdiv(call.dim, block)
    tensors = call.amplitude, call.phase, call.frequency, call.positions, call.result_gradient, order, bounds
    gradients = call.amplitude_gradient, call.phase_gradient, call.frequency_gradient
    sizes = blocks, call.dim, call.shortest, 512 // block, block
    launch(embedding_frequency_bwd_kernel, call.rows * blocks, Options(maxnreg=168), *tensors, *gradients, *sizes)
