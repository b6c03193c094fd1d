"""The pieces of a step of a circuit. See qlayers/ops/circuit/schedule.py.

A tile is `[SIZE, ROWS]`: one block of amplitudes for each of ROWS samples. Where Triton sees no contiguous axis, it
lays threads along the first, so they read neighbouring amplitudes. A gate is the quaternion w − i (x X + y Y + z Z).
"""

import functools
from typing import Any, NamedTuple

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import graphs
from qlayers.kernels.common.numerics import cos_and_sin
from qlayers.ops.circuit import gates, schedule

BLOCK_BITS = 12  # a block and its gradient then fill half of a processor's registers
_LOW_BITS = 4  # 128 bytes that lie side by side
SAMPLE, SHARED, FIXED, SIGN = map(tl.constexpr, (gates.SAMPLE, gates.SHARED, gates.FIXED, schedule.SIGN))
# The table holds bases, steps and rotations. A step is its kind, three masks, and where its rotations begin and end.
STEP = tl.constexpr(6)
# A rotation is its axis, its source, and its slot or the bits of its fixed cosine and sine.
ROTATION = tl.constexpr(4)


class Stage(NamedTuple):
    basis: int  # this and the next two are places in the table
    first_step: int
    end_step: int
    outer_bits: int  # which number its blocks
    live: int  # the amplitudes of a block that may be other than zero before it


class Program(NamedTuple):
    table: Tensor  # it begins with the basis of the start
    stages: tuple[Stage, ...]
    block_bits: int
    phase: complex


def _rotation_row(rotation: gates.Rotation) -> list[int]:
    if rotation.source != gates.FIXED:
        return [*rotation, 0]
    turn = gates.PHASES[rotation.slot]
    return [*rotation[:2], *numpy.array([turn.real, turn.imag], numpy.float32).view(numpy.int32).tolist()]


@functools.lru_cache(256)
def _compile(text: str, qubits: int, has_start: bool, device: torch.device) -> Program:
    found = schedule.schedule(text, qubits, has_start, BLOCK_BITS, _LOW_BITS)
    table, stages = [*found.start_basis], []
    for stage in found.stages:
        basis, steps = len(table), list[int]()
        table += stage.basis
        for step in stage.steps:
            first = len(table)
            table += [number for rotation in step.rotations for number in _rotation_row(rotation)]
            steps += step.kind, step.flip, step.value, step.control, first, len(table)
        outer_bits = len(stage.basis) - found.block_bits
        stages.append(Stage(basis, len(table), len(table) + len(steps), outer_bits, 2**stage.live))
        table += steps
    table.append(0)  # so that it is never empty, and has an address
    # While "reduce-overhead" warms up, this thread allocates in a graph's memory, where no tensor may stay.
    numbers = graphs.in_a_fresh_thread(lambda: torch.tensor(table, dtype=torch.int32, device=device))
    return Program(numbers, tuple(stages), found.block_bits, gates.PHASES[found.phase])


def program_of(text: str, qubits: int, has_start: bool, device: torch.device) -> Program:
    program = _compile(text, qubits, has_start, device)
    if graphs.is_capturing(device):
        graphs.keep_for_good(program)
    return program


@triton.jit
def places(basis: tl.tensor, block: tl.tensor, outer_bits: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Where the amplitudes of a block lie in a ket, `[SIZE, 1]`."""
    index = tl.arange(0, 1 << BITS)[:, None]
    origin = tl.full((), 0, tl.int32)
    for bit in range(outer_bits):
        origin ^= tl.load(basis + BITS + bit) * (block >> bit & 1).to(tl.int32)
    found = tl.full(index.shape, 0, tl.int32) + origin
    for bit in tl.static_range(BITS):
        found ^= tl.load(basis + bit) * (index >> bit & 1)
    return found


@triton.jit
def rotation(entry: tl.tensor, angles: tl.tensor, shared: tl.tensor, starts: tl.tensor, inside: tl.tensor) -> Any:
    """The gate of one rotation for each sample, `[1, ROWS]`. `starts` are the places of the samples' angles."""
    axis, source, slot = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    zero = tl.full(starts.shape, 0, tl.float32)
    cos, sin = zero + slot.to(tl.float32, bitcast=True), zero + tl.load(entry + 3).to(tl.float32, bitcast=True)
    if source != FIXED:
        angle = zero
        if angles is not None:
            angle += tl.load(angles + starts + slot, tl.where(source == SAMPLE, inside, False), 0.0)
        if shared is not None:
            angle += tl.load(shared + slot, source == SHARED, 0.0)
        cos, sin = cos_and_sin(angle * 0.5)
    return cos, tl.where(axis == 0, sin, 0.0), tl.where(axis == 1, sin, 0.0), tl.where(axis == 2, sin, 0.0)


@triton.jit
def after(second: tl.tuple, first: tl.tuple) -> Any:
    """The product of two gates."""
    aw, ax, ay, az = second
    bw, bx, by, bz = first
    return (
        aw * bw - ax * bx - ay * by - az * bz,
        aw * bx + ax * bw + ay * bz - az * by,
        aw * by + ay * bw + az * bx - ax * bz,
        aw * bz + az * bw + ax * by - ay * bx,
    )


@triton.jit
def before(gate: tl.tuple, torque: tl.tuple) -> Any:
    """The torque before a gate, from the torque after it. The torque is Im ⟨gradient| P |ket⟩ for P = X, Y, Z."""
    w, x, y, z = gate
    tx, ty, tz = torque
    cx, cy, cz = 2 * (ty * z - tz * y), 2 * (tz * x - tx * z), 2 * (tx * y - ty * x)
    return tx + w * cx + cy * z - cz * y, ty + w * cy + cz * x - cx * z, tz + w * cz + cx * y - cy * x


@triton.jit
def signs_and_controls(step: tl.tensor, block: tl.tensor, BITS: tl.constexpr) -> Any:
    """For each amplitude of a block, `[SIZE, 1]`: 1 or −1 by the qubit's value, and whether the gate acts on it."""
    value, control = tl.load(step + 2), tl.load(step + 3)
    index, number, low = tl.arange(0, 1 << BITS)[:, None], block.to(tl.int32), (1 << BITS) - 1
    # Both parities at once, one in each half of a word. Neither the index nor the block has more than 16 bits.
    outer = (number & value >> BITS) | (number & control >> BITS) << 16
    bits = ((index | index << 16) & ((value & low) | (control & low) << 16)) ^ outer
    for level in tl.static_range(4):
        bits ^= bits >> (8 >> level)
    return tl.where((bits & 1) == 0, 1.0, -1.0), (bits & 0x10000) >= tl.where(control == 0, 0, 1)


@triton.jit
def _flipped(x: tl.tensor, flip: tl.tensor) -> tl.tensor:
    """On a single axis `gather` goes through shared memory. Neighbouring threads then read different banks."""
    SIZE: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = x.shape[1]
    found = tl.gather(tl.reshape(tl.trans(x), (ROWS * SIZE,)), tl.arange(0, ROWS * SIZE) ^ flip, 0)
    return tl.trans(tl.reshape(found, (ROWS, SIZE)))


@triton.jit
def partners(re: tl.tensor, im: tl.tensor, flip: tl.tensor) -> Any:
    """The amplitudes with the qubit flipped."""
    if flip != 0:
        re, im = _flipped(re, flip), _flipped(im, flip)
    return re, im


@triton.jit
def rotated(
    gate: tl.tuple, kind: tl.tensor, sign: tl.tensor, enabled: tl.tensor, own: tl.tuple, partner: tl.tuple
) -> Any:
    w, x, y, z = gate
    re, im = own
    other_re, other_im = partner
    w = tl.where(kind == SIGN, sign, w)
    new_re = w * re + x * other_im + sign * (z * im - y * other_re)
    new_im = w * im - x * other_re - sign * (z * re + y * other_im)
    return tl.where(enabled, new_re, re), tl.where(enabled, new_im, im)


@triton.jit
def _split_square(part: tl.tensor) -> Any:
    high = part + 6144.0 - 6144.0  # a multiple of 2⁻¹¹, so that such squares and their sum are exact
    return high * high, (part - high) * (part + high)


@triton.jit
def without_drift(gate: tl.tuple, drift: tl.tensor, step: tl.tensor) -> Any:
    """Take out of a gate how much the rounded gates before it have stretched the ket, and give what is then left.

    Where gates repeat, that error would add up with one sign. A controlled gate reaches only part of the ket.
    """
    w, x, y, z = gate
    if tl.load(step + 3) == 0:
        w, x, y, z = w - w * drift, x - x * drift, y - y * drift, z - z * drift
        coarse_w, fine_w = _split_square(w)
        coarse_x, fine_x = _split_square(x)
        coarse_y, fine_y = _split_square(y)
        coarse_z, fine_z = _split_square(z)
        drift += 0.5 * ((coarse_w + coarse_x + coarse_y + coarse_z - 1) + (fine_w + fine_x + fine_y + fine_z))
    return w, x, y, z, drift
