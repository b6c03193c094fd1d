"""A list of gates on kets. Each stage is one launch, in which a program keeps one block of amplitudes in registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.circuit.steps import (
    ROTATION,
    SAMPLE,
    SHARED,
    STEP,
    Program,
    after,
    before,
    partners,
    places,
    program_of,
    rotated,
    rotation,
    signs_and_controls,
    without_drift,
)
from qlayers.kernels.common.keywords import launch_by_name
from qlayers.kernels.common.launch import Options, cdiv, floats, kernel, launch
from qlayers.kernels.common.tiles import gather_numbers, program, scatter_numbers

_FIRST, _LAST = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _identity(ROWS: tl.constexpr) -> Any:
    zero = tl.full((1, ROWS), 0, tl.float32)
    return zero + 1, zero, zero, zero


@kernel
def circuit_fwd_kernel(
    out: tl.tensor,
    source: tl.tensor,
    angles: tl.tensor,
    shared: tl.tensor,
    table: tl.tensor,
    batch: tl.int64,
    dim: tl.int64,
    slots: tl.int64,
    source_basis: tl.int64,
    basis: tl.int64,
    first_step: tl.int64,
    end_step: tl.int64,
    outer_bits: tl.int64,
    live: tl.int64,
    phase_re: tl.tensor,
    phase_im: tl.tensor,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With no live amplitude in the source, it starts from |0…0⟩."""
    tile = program() >> outer_bits
    block, sample = program() - (tile << outer_bits), tile * ROWS + tl.arange(0, ROWS)[None, :]
    inside, index = sample < batch, tl.arange(0, 1 << BITS)[:, None]
    where = sample * dim + places(table + source_basis, block, outer_bits, BITS)
    re, im = gather_numbers(source, where, inside & (index < live))
    re = tl.where(index + live == 0, 1.0, re)
    re, im = re * phase_re - im * phase_im, re * phase_im + im * phase_re
    drift = tl.full((1, ROWS), 0, tl.float32)
    for step in range(first_step, end_step, STEP):
        w, x, y, z = _identity(ROWS)
        for entry in range(tl.load(table + step + 4), tl.load(table + step + 5), ROTATION):
            w, x, y, z = after(rotation(table + entry, angles, shared, sample * slots, inside), (w, x, y, z))
        w, x, y, z, drift = without_drift((w, x, y, z), drift, table + step)
        sign, enabled = signs_and_controls(table + step, block, BITS)
        partner = partners(re, im, tl.load(table + step + 1))
        re, im = rotated((w, x, y, z), tl.load(table + step), sign, enabled, (re, im), partner)
    tl.debug_barrier()  # the source may be the output
    scatter_numbers(out, sample * dim + places(table + basis, block, outer_bits, BITS), inside, re, im)


@triton.jit
def _clear(sums: tl.tensor, row: tl.tensor, inside: tl.tensor, count: tl.tensor) -> None:
    """Zero rows `[1, ROWS]` of `count` sums each."""
    WIDTH: tl.constexpr = 256 // row.shape[1]
    for first in range(0, count, WIDTH):
        column = first + tl.arange(0, WIDTH)[:, None]
        tl.store(sums + row * count + column, 0.0, inside & (column < count))


@triton.jit
def _add_to(sums: tl.tensor, terms: tl.tensor, inside: tl.tensor) -> None:
    """Many threads read each sum, and one writes it."""
    tl.debug_barrier()
    total = tl.load(sums, inside, 0.0) + terms
    tl.debug_barrier()
    tl.store(sums, total, inside)


@kernel
def circuit_bwd_kernel(
    kets: tl.tensor,
    upstream: tl.tensor,
    kets_out: tl.tensor,
    gradient_out: tl.tensor,
    angles: tl.tensor,
    shared: tl.tensor,
    angle_sums: tl.tensor,
    shared_sums: tl.tensor,
    table: tl.tensor,
    batch: tl.int64,
    slots: tl.int64,
    shared_slots: tl.int64,
    out_basis: tl.int64,
    basis: tl.int64,
    first_step: tl.int64,
    end_step: tl.int64,
    outer_bits: tl.int64,
    live: tl.int64,
    ends: tl.int64,
    phase_re: tl.tensor,
    phase_im: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Undo a stage on the kets and on their gradient, and store the `live` amplitudes of each.

    `ends` has a flag for the circuit's last stage, which clears the sums, and one for its first, which stores no kets.

    Each block of each sample has its own row of `angle_sums`, and each block of each tile one of `shared_sums`. No
    other program touches those, so they are added to with no atomics.
    """
    BITS: tl.constexpr = TILE[0]
    ROWS: tl.constexpr = TILE[1]
    tile, dim = program() >> outer_bits, tl.full((), 1 << BITS, tl.int64) << outer_bits
    block, sample = program() - (tile << outer_bits), tile * ROWS + tl.arange(0, ROWS)[None, :]
    inside, index = sample < batch, tl.arange(0, 1 << BITS)[:, None]
    own_row, shared_row = sample * (dim >> BITS) + block, tile * (dim >> BITS) + block
    if ends & _LAST:
        if angle_sums is not None:
            _clear(angle_sums, own_row, inside, slots)
        if shared_sums is not None:
            _clear(shared_sums, tl.full((1, 1), 0, tl.int64) + shared_row, tl.full((1, 1), 1, tl.int1), shared_slots)
    where = sample * dim + places(table + basis, block, outer_bits, BITS)
    re, im = gather_numbers(kets, where, inside)
    gradient_re, gradient_im = gather_numbers(upstream, where, inside)
    drift = tl.full((1, ROWS), 0, tl.float32)
    for back in range(STEP, end_step - first_step + STEP, STEP):
        step = table + end_step - back
        kind, flip, first, end = tl.load(step), tl.load(step + 1), tl.load(step + 4), tl.load(step + 5)
        sign, enabled = signs_and_controls(step, block, BITS)
        other_re, other_im = partners(re, im, flip)
        on_re, on_im = tl.where(enabled, gradient_re, 0.0), tl.where(enabled, gradient_im, 0.0)
        tx = tl.sum(on_re * other_im - on_im * other_re, 0)[None, :]
        ty = -tl.sum(sign * (on_re * other_re + on_im * other_im), 0)[None, :]
        tz = tl.sum(sign * (on_re * im - on_im * re), 0)[None, :]
        w, x, y, z = _identity(ROWS)
        for behind in range(ROTATION, end - first + ROTATION, ROTATION):
            entry = table + end - behind
            axis, source, slot = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
            share = 0.5 * tl.where(axis == 0, tx, tl.where(axis == 1, ty, tz))
            if angle_sums is not None:  # noqa: SIM102 (the first is decided when compiling)
                if source == SAMPLE:
                    _add_to(angle_sums + own_row * slots + slot, share, inside)
            if shared_sums is not None:  # noqa: SIM102
                if source == SHARED:
                    _add_to(shared_sums + shared_row * shared_slots + slot, tl.sum(tl.where(inside, share, 0.0)), True)
            gate = rotation(entry, angles, shared, sample * slots, inside)
            tx, ty, tz = before(gate, (tx, ty, tz))
            w, x, y, z = after((w, x, y, z), gate)
        w, x, y, z, drift = without_drift((w, x, y, z), drift, step)
        re, im = rotated((w, -x, -y, -z), kind, sign, enabled, (re, im), (other_re, other_im))
        partner = partners(gradient_re, gradient_im, flip)
        gradient_re, gradient_im = rotated((w, -x, -y, -z), kind, sign, enabled, (gradient_re, gradient_im), partner)
    tl.debug_barrier()  # the inputs may be the outputs
    where = sample * dim + places(table + out_basis, block, outer_bits, BITS)
    scatter_numbers(kets_out, where, inside & (index < tl.where((ends & _FIRST) != 0, 0, live)), re, im)
    re, im = gradient_re * phase_re + gradient_im * phase_im, gradient_im * phase_re - gradient_re * phase_im
    scatter_numbers(gradient_out, where, inside & (index < live), re, im)


def _plan(call: Call) -> tuple[Program, int, int, Options]:
    """The program, the samples in a tile, the number of tiles, and options that give a thread eight amplitudes."""
    found = program_of(call.gates, call.qubits, call.start is not None, call.result.device)
    rows = min(max(1024 >> found.block_bits, 1), 128)
    warps = max(2**found.block_bits // 256, 4)
    return found, rows, cdiv(call.batch, rows), Options(warps, maxnreg=min(2048 // warps, 232))


def _slots(angles: Tensor | None) -> int:
    return 0 if angles is None else angles.shape[-1]


def forward(call: Call) -> None:
    found, rows, tiles, options = _plan(call)
    for position, stage in enumerate(found.stages):
        source, source_basis, live, phase = call.result, stage.basis, stage.live, 1 + 0j
        if not position:
            source, live = (call.result, 0) if call.start is None else (call.start, live)
            source_basis, phase = 0, found.phase
        launch(
            circuit_fwd_kernel,
            tiles << stage.outer_bits,
            options,
            *(call.result, source, call.angles, call.shared, found.table),
            *(call.batch, call.dim, _slots(call.angles), source_basis, *stage[:4], live),
            *(phase.real, phase.imag, found.block_bits, rows),
        )


def _sums(gradient: Tensor | None, rows: int, terms: int) -> Tensor | None:
    """Room for `terms` partial sums of each row of a gradient."""
    return gradient if gradient is None or terms == 1 else floats(gradient, rows, terms, gradient.shape[-1])


def backward(call: Call) -> None:
    found, rows, tiles, options = _plan(call)
    blocks, last = call.dim >> found.block_bits, len(found.stages) - 1
    angle_sums = _sums(call.angles_gradient, call.batch, blocks)
    shared_sums = _sums(call.shared_gradient, 1, tiles * blocks)
    # With a single stage nothing is stored between stages, and any kets will do as an address.
    between = [torch.empty_like(call.result) if last else call.result for _ in range(2)]
    for position, stage in reversed([*enumerate(found.stages)]):
        kets, upstream = (call.result, call.result_gradient) if position == last else between
        out, out_basis, live, phase = between[1], stage.basis, stage.live, 1 + 0j
        if not position:
            out, live = (out, 0) if call.start_gradient is None else (call.start_gradient, stage.live)
            out_basis, phase = 0, found.phase
        launch_by_name(
            circuit_bwd_kernel,
            tiles << stage.outer_bits,
            options,
            kets=kets,
            upstream=upstream,
            kets_out=between[0],
            gradient_out=out,
            angles=call.angles,
            shared=call.shared,
            angle_sums=angle_sums,
            shared_sums=shared_sums,
            table=found.table,
            batch=call.batch,
            slots=_slots(call.angles),
            shared_slots=_slots(call.shared),
            out_basis=out_basis,
            basis=stage.basis,
            first_step=stage.first_step,
            end_step=stage.end_step,
            outer_bits=stage.outer_bits,
            live=live,
            ends=_FIRST.value * (position == 0) + _LAST.value * (position == last),
            phase_re=phase.real,
            phase_im=phase.imag,
            TILE=(found.block_bits, rows),
        )
    for sums, gradient in ((angle_sums, call.angles_gradient), (shared_sums, call.shared_gradient)):
        if sums is not None and sums is not gradient:
            torch.sum(sums, 1, out=gradient.view(len(sums), -1))
