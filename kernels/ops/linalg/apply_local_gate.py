"""A gate on two subsystems. A ket is a matrix: its rows are their values, and its columns those of all the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import INTERPRETED, Options, cdiv, kernel, launch, limits, parts_of
from qlayers.kernels.common.tiles import gather_numbers, program, scatter_numbers

_ENTRIES = 2**15 if INTERPRETED else 512  # of a tile; the interpreter's time goes by the number of programs


@triton.jit
def _column_starts(
    column: tl.tensor, gap: tl.tensor, inner: tl.tensor, first_dim: tl.tensor, second_dim: tl.tensor
) -> tl.tensor:
    outer = column // inner
    return (outer + outer // gap * gap * (first_dim - 1)) * second_dim * inner + column - outer * inner


@triton.jit
def _row_starts(row: tl.tensor, gap: tl.tensor, inner: tl.tensor, second_dim: tl.tensor) -> tl.tensor:
    return (row // second_dim * gap * second_dim + row % second_dim) * inner


@kernel
def apply_local_gate_fwd_kernel(
    kets: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    columns: tl.int64,
    gap: tl.int64,
    inner: tl.int64,
    first_dim: tl.int64,
    second_dim: tl.int64,
    ADJOINT: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    side = first_dim * second_dim
    down, across = tl.cdiv(side, ROWS), tl.cdiv(columns, COLUMNS)
    state = program() // down // across
    row = (program() % down * ROWS + tl.arange(0, ROWS))[:, None]
    column = (program() // down % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    starts = state * columns * side + _column_starts(column, gap, inner, first_dim, second_dim)
    re, im = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
    for term in range(side):
        x, y = gather_numbers(kets, starts + _row_starts(term, gap, inner, second_dim), column < columns, PARTS)
        a, b = gather_numbers(
            gates, state * side * side + (term * side + row if ADJOINT else row * side + term), row < side, PARTS
        )
        if ADJOINT:
            b = -b
        re += a * x - b * y
        im += a * y + b * x
    places, inside = starts + _row_starts(row, gap, inner, second_dim), (row < side) & (column < columns)
    scatter_numbers(out, places, inside, re, im, PARTS)


@kernel
def apply_local_gate_bwd_kernel(
    kets: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    columns: tl.int64,
    gap: tl.int64,
    inner: tl.int64,
    first_dim: tl.int64,
    second_dim: tl.int64,
    shares: tl.int64,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Σ upstream[i] conj(ket[j]) over one share of the columns, for one j."""
    side = first_dim * second_dim
    down = tl.cdiv(side, ROWS)
    term, task = program() % side, program() // side // down
    row = (program() // side % down * ROWS + tl.arange(0, ROWS))[:, None]
    re, im = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
    for left in range(task % shares * COLUMNS, columns, shares * COLUMNS):
        column = (left + tl.arange(0, COLUMNS))[None, :]
        starts = task // shares * columns * side + _column_starts(column, gap, inner, first_dim, second_dim)
        x, y = gather_numbers(kets, starts + _row_starts(term, gap, inner, second_dim), column < columns, PARTS)
        a, b = gather_numbers(
            upstream, starts + _row_starts(row, gap, inner, second_dim), (row < side) & (column < columns), PARTS
        )
        re += a * x + b * y
        im += b * x - a * y
    places = out + PARTS * ((task * side + row) * side + term)
    tl.store(places, tl.sum(re, 1)[:, None], row < side)
    if PARTS == 2:
        tl.store(places + 1, tl.sum(im, 1)[:, None], row < side)


def _plan(call: Call) -> tuple[tuple[int, ...], int, int]:
    """The kernels' sizes, the side of the gate, and the rows of a tile."""
    side = call.first_dim * call.second_dim
    sizes = call.tokens * call.positions * call.inner, call.positions, call.inner, call.first_dim, call.second_dim
    return sizes, side, min(max(triton.next_power_of_2(side), 2), 16)


def _apply(call: Call, kets: Tensor, out: Tensor, adjoint: bool) -> None:
    sizes, side, rows = _plan(call)
    programs = call.batch * cdiv(side, rows) * cdiv(sizes[0], _ENTRIES // rows)
    launch(
        apply_local_gate_fwd_kernel,
        programs,
        Options(),
        kets,
        call.gate,
        out,
        *sizes,
        adjoint,
        parts_of(kets),
        rows,
        _ENTRIES // rows,
    )


def forward(call: Call) -> None:
    _apply(call, call.state, call.result, False)


def backward(call: Call) -> None:
    if call.state_gradient is not None:
        _apply(call, call.result_gradient, call.state_gradient, True)
    if call.gate_gradient is None:
        return
    sizes, side, rows = _plan(call)
    tasks = call.batch * side * cdiv(side, rows)
    shares = min(cdiv(sizes[0], _ENTRIES // rows), cdiv(16 * limits(call.state.device).processors, tasks))
    whole = call.gate_gradient
    partial = whole if shares == 1 else whole.new_empty(call.batch, shares, side, side)
    tensors = call.state, call.result_gradient, partial
    launch(
        apply_local_gate_bwd_kernel,
        tasks * shares,
        Options(),
        *tensors,
        *sizes,
        shares,
        parts_of(call.state),
        rows,
        _ENTRIES // rows,
    )
    if shares > 1:
        torch.sum(partial, 1, out=whole)
