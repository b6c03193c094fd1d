"""⟨X⟩, ⟨Y⟩ and ⟨Z⟩ of each qubit. A row of a tile is a whole ket, or one block of a wider one."""

from typing import Any

import triton
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, floats, kernel, launch
from qlayers.kernels.common.numerics import add_squares, no_squares, reciprocal, root
from qlayers.kernels.common.tiles import gather_numbers, program, scatter_numbers

_BLOCK_BITS = 10  # of a tile
_TERMS = 512  # the blocks whose sums are added at once


@triton.jit
def _amplitudes(kets: tl.tensor, where: tl.tensor, inside: tl.tensor, REAL: tl.constexpr) -> Any:
    if REAL:
        re, im = tl.load(kets + where, inside, 0.0), tl.full(where.shape, 0, tl.float32)
    else:
        re, im = gather_numbers(kets, where, inside)
    return re, im


@triton.jit
def _write(
    out: tl.tensor, copy: tl.tensor, where: tl.tensor, inside: tl.tensor, value: tl.tensor, DONE: tl.constexpr
) -> None:
    if DONE:
        value = tl.where(value < -1, -1.0, tl.where(value > 1, 1.0, value))
    tl.store(out + where, value, inside)
    if copy is not None:
        tl.store(copy + where, value, inside)


@kernel
def pauli_expectations_fwd_kernel(
    kets: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    norms: tl.tensor,
    rows: tl.int64,
    qubits: tl.int64,
    outputs: tl.int64,
    x_place: tl.int64,
    y_place: tl.int64,
    z_place: tl.int64,
    REAL: tl.constexpr,
    WHOLE: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Of a block it writes the norm and Re ⟨unit(block)| P |ket⟩, in which no square can overflow or vanish."""
    row = program() * ROWS + tl.arange(0, ROWS)
    inside, where = row < rows, (row << BITS)[:, None] + tl.arange(0, 1 << BITS)[None, :]
    re, im = _amplitudes(kets, where, inside[:, None], REAL)
    exponent, squares = no_squares(ROWS)
    exponent, squares = add_squares(exponent, squares, re)
    exponent, squares = add_squares(exponent, squares, im)
    norm = root(exponent, squares)
    tl.store(norms + row, norm, inside)
    inverse = reciprocal(norm)
    re, im = re * inverse[:, None], im * inverse[:, None]
    for wire in range(qubits):
        flip, first = tl.full((), 1, tl.int64) << qubits - 1 - wire, row * outputs + wire
        sign = tl.where((where & flip) == 0, 1.0, -1.0)
        if z_place >= 0:
            z = tl.sum(sign * (re * re + im * im), 1)
            _write(out, copy, first + z_place * qubits, inside, z if WHOLE else z * norm, WHOLE)
        if tl.maximum(x_place, y_place) >= 0:
            other_re, other_im = _amplitudes(kets, where ^ flip, inside[:, None], REAL)
            if x_place >= 0:
                x = tl.sum(re * other_re + im * other_im, 1)
                _write(out, copy, first + x_place * qubits, inside, x * inverse if WHOLE else x, WHOLE)
            if y_place >= 0:
                y = tl.sum(sign * (re * other_im - im * other_re), 1)
                _write(out, copy, first + y_place * qubits, inside, y * inverse if WHOLE else y, WHOLE)


@kernel
def pauli_expectations_fold_kernel(
    partial: tl.tensor,
    block_norms: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    norms: tl.tensor,
    blocks: tl.int64,
    outputs: tl.int64,
    TERMS: tl.constexpr,
) -> None:
    """One output of one wide ket, from the sums of its blocks."""
    sample, output, one = program() // outputs, program() % outputs, tl.full((1,), 0, tl.int64)
    exponent, squares = no_squares(1)
    for first in range(0, blocks, TERMS):
        block = first + tl.arange(0, TERMS)[None, :]
        exponent, squares = add_squares(
            exponent, squares, tl.load(block_norms + sample * blocks + block, block < blocks, 0.0)
        )
    norm = root(exponent, squares)
    tl.store(norms + sample + one, norm, one + output == 0)
    inverse, total = reciprocal(norm)[:, None], tl.full((1, TERMS), 0, tl.float32)
    for first in range(0, blocks, TERMS):
        block = first + tl.arange(0, TERMS)[None, :]
        share = tl.load(block_norms + sample * blocks + block, block < blocks, 0.0) * inverse
        total += share * (
            tl.load(partial + (sample * blocks + block) * outputs + output, block < blocks, 0.0) * inverse
        )
    _write(out, copy, program() + one, one == 0, tl.sum(total, 1), True)


@triton.jit
def _upstream(upstream: tl.tensor, values: tl.tensor, where: tl.tensor, inside: tl.tensor, mean: tl.tensor) -> Any:
    found = tl.load(upstream + where, inside, 0.0)
    return found, mean + found * tl.load(values + where, inside, 0.0)


@kernel
def pauli_expectations_bwd_kernel(
    kets: tl.tensor,
    upstream: tl.tensor,
    values: tl.tensor,
    gradient: tl.tensor,
    norms: tl.tensor,
    rows: tl.int64,
    qubits: tl.int64,
    outputs: tl.int64,
    x_place: tl.int64,
    y_place: tl.int64,
    z_place: tl.int64,
    REAL: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """2 (G − ⟨G⟩) unit(ket) / norm, where G is the sum of the Pauli matrices times their upstream gradients."""
    row = (program() * ROWS + tl.arange(0, ROWS))[:, None]
    inside, sample, where = row < rows, row >> qubits - BITS, (row << BITS) + tl.arange(0, 1 << BITS)[None, :]
    inverse, mean = reciprocal(tl.load(norms + sample, inside, 0.0)), tl.full((ROWS, 1), 0, tl.float32)
    diagonal = tl.full(where.shape, 0, tl.float32)
    total_re, total_im = diagonal, diagonal
    for wire in range(qubits):
        flip, first = tl.full((), 1, tl.int64) << qubits - 1 - wire, sample * outputs + wire
        sign = tl.where((where & flip) == 0, 1.0, -1.0)
        z, mean = _upstream(upstream, values, first + z_place * qubits, tl.where(z_place >= 0, inside, False), mean)
        diagonal += sign * z
        if tl.maximum(x_place, y_place) >= 0:
            x, mean = _upstream(upstream, values, first + x_place * qubits, tl.where(x_place >= 0, inside, False), mean)
            y, mean = _upstream(upstream, values, first + y_place * qubits, tl.where(y_place >= 0, inside, False), mean)
            other_re, other_im = _amplitudes(kets, where ^ flip, inside, REAL)
            other_re, other_im = other_re * inverse, other_im * inverse
            total_re += x * other_re + sign * y * other_im
            total_im += x * other_im - sign * y * other_re
    re, im = _amplitudes(kets, where, inside, REAL)
    total_re = (total_re + (diagonal - mean) * (re * inverse)) * (2 * inverse)
    total_im = (total_im + (diagonal - mean) * (im * inverse)) * (2 * inverse)
    if REAL:
        tl.store(gradient + where, total_re, inside)
    else:
        scatter_numbers(gradient, where, inside, total_re, total_im)


def _plan(call: Call) -> tuple[int, tuple[int, ...], tuple[int, int]]:
    """The number of programs, the kernels' sizes, and the tile."""
    bits = min(call.qubits, _BLOCK_BITS)
    rows, each = call.batch << call.qubits - bits, min(2 ** (_BLOCK_BITS - bits), 128)
    return cdiv(rows, each), (rows, call.qubits, call.outputs, call.x_place, call.y_place, call.z_place), (bits, each)


def forward(call: Call) -> None:
    programs, sizes, tile = _plan(call)
    whole, results = sizes[0] == call.batch, (call.result, call.values, call.norms)
    out = results if whole else (floats(call.result, sizes[0], call.outputs), None, floats(call.result, sizes[0]))
    options, real = Options(maxnreg=232), not call.kets.is_complex()
    launch(pauli_expectations_fwd_kernel, programs, options, call.kets, *out, *sizes, real, whole, *tile)
    if not whole:
        arguments = out[0], out[2], *results, sizes[0] // call.batch, call.outputs, _TERMS
        launch(pauli_expectations_fold_kernel, call.batch * call.outputs, options, *arguments)


def backward(call: Call) -> None:
    if call.kets_gradient is not None:
        programs, sizes, tile = _plan(call)
        tensors = call.kets, call.result_gradient, call.values, call.kets_gradient, call.norms
        options, real = Options(maxnreg=232), not call.kets.is_complex()
        launch(pauli_expectations_bwd_kernel, programs, options, *tensors, *sizes, real, *tile)
