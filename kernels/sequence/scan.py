"""Scans of ρ → Σ_k K_k ρ K_k† on packed matrices S = Re ρ + Im ρ. One program takes a sequence from end to end.

For K = A + iB, half a step is X + iY = K (S − iSᵀ), and the other half adds X Aᵀ + Y Bᵀ to the result. The adjoint step
is the same with K†, and its half gives the gradient of K as (X + iY)† (S − iSᵀ). A state of any size passes through the
cache a tile at a time, with a barrier after each pass. The products are in float32 proper: tensor cores truncate, and
so would err the same way in every step. States in float64, which are those that meet outcomes, take one term at a time.

Real operators have B = 0 and symmetric states, so Y is not needed, and the gradient of K is 2 XᵀS.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch, parts_of
from qlayers.kernels.common.tiles import locate, only_if, program, store, store_numbers
from qlayers.kernels.kets.embedding_bwd import fill_keys, sort_by_row

_RUN = tl.constexpr(256)  # entries of a state that are handled together; no two threads may share one
_TINY = tl.constexpr(1.1754943508222875e-38)
_ROUNDING = tl.constexpr(2.0**-23)
MARGIN = tl.constexpr(2.0**-51)  # qlayers/ops/sequence/hmm_filter.py gives the reasons for the margin and the floor
_OPTIONS = Options(num_warps=8, maxnreg=255)
PROGRAMS = 4096  # that share the operators' gradient


@triton.jit
def _tile(
    matrix: tl.tensor, i: tl.tensor, j: tl.tensor, dim: tl.tensor, TRANSPOSED: tl.constexpr, STEP: tl.constexpr = 1
) -> tl.tensor:
    i, j = i[:, None], j[None, :]
    return tl.load(matrix + STEP * (j * dim + i if TRANSPOSED else i * dim + j), (i < dim) & (j < dim), 0.0)


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if total.dtype == tl.float64:
        total += a.to(tl.float64) * b.to(tl.float64)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def _times_state(
    x: tl.tensor, y: tl.tensor, a: tl.tensor, b: tl.tensor, state: tl.tensor, i: tl.tensor, j: tl.tensor, dim: tl.tensor
) -> Any:
    """Add (a + ib) times a tile of S − iSᵀ to x + iy."""
    straight, turned = _tile(state, i, j, dim, False), _tile(state, i, j, dim, True)
    return _add_product(b, turned, _add_product(a, straight, x)), _add_product(-a, turned, _add_product(b, straight, y))


@triton.jit
def _step(
    state: tl.tensor,
    operators: tl.tensor,
    halves: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    ADJOINT: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Take a step in place, leave X and Y of each operator in `halves`, and return the new trace."""
    DEPTH: tl.constexpr = 1 if state.dtype.element_ty == tl.float64 else 16
    area, tiles, local, depth = dim * dim, tl.cdiv(dim, BLOCK), tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    zero = tl.full((BLOCK, BLOCK), 0, state.dtype.element_ty)
    for k in range(0, count):
        operator, half = operators + PARTS * k * area, halves + PARTS * k * area
        for tile in range(0, tiles * tiles):
            i, left, x, y = tile // tiles * BLOCK + local, tile % tiles * BLOCK, zero, zero
            for first in range(0, dim, DEPTH):
                a = _tile(operator, i, first + depth, dim, ADJOINT, PARTS)
                if PARTS == 2:
                    b = _tile(operator + 1, i, first + depth, dim, ADJOINT, 2)
                    x, y = _times_state(x, y, a, -b if ADJOINT else b, state, first + depth, left + local, dim)
                else:
                    x = _add_product(a, _tile(state, first + depth, left + local, dim, False), x)
            store(half, i, i < dim, left, dim, x)
            if PARTS == 2:
                store(half + area, i, i < dim, left, dim, y)
    tl.debug_barrier()
    diagonal = zero
    for tile in range(0, tiles * tiles):
        i, left, total = tile // tiles * BLOCK + local, tile % tiles * BLOCK, zero
        for k in range(0, count if PARTS == 2 else tl.where(tile // tiles > tile % tiles, 0, count)):
            operator, half = operators + PARTS * k * area, halves + PARTS * k * area
            for first in range(0, dim, DEPTH):
                a = _tile(operator, first + depth, left + local, dim, not ADJOINT, PARTS)
                total = _add_product(_tile(half, i, first + depth, dim, False), a, total)
                if PARTS == 2:
                    b = _tile(operator + 1, first + depth, left + local, dim, not ADJOINT, 2)
                    total = _add_product(_tile(half + area, i, first + depth, dim, False), -b if ADJOINT else b, total)
        row, column = i[:, None], left + local[None, :]
        if PARTS == 2:
            store(state, i, i < dim, left, dim, total)
        else:  # the upper triangle is stored twice, so the state is exactly symmetric
            tl.store(state + row * dim + column, total, (row <= column) & (column < dim))
            tl.store(state + column * dim + row, total, (row < column) & (column < dim))
        diagonal += tl.where(row == column, total, 0.0)
    tl.debug_barrier()
    return tl.sum(diagonal)


@triton.jit
def _entries(matrix: tl.tensor, at: tl.tensor, inside: tl.tensor, dim: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Of a packed matrix that comes from outside. For real operators they are those of its symmetric part."""
    entries = tl.load(matrix + at, inside, 0.0)
    if PARTS == 1:
        entries = 0.5 * entries + 0.5 * tl.load(matrix + at % dim * dim + at // dim, inside, 0.0)
    return entries


@triton.jit
def _reach(
    state: tl.tensor,
    operators: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    """Store the diagonal Σ_kj |K_kij|² |ρ_jj| of a step in which nothing cancels. Return its sum, and Σ |K_kij|²."""
    local, zero = tl.arange(0, BLOCK), tl.full((BLOCK, BLOCK), 0, tl.float64)
    sizes, squares = zero, zero
    for top in range(0, dim, BLOCK):
        i, rows = top + local, zero
        for k in range(0, count):
            for left in range(0, dim, BLOCK):
                j, operator = left + local, operators + PARTS * k * dim * dim
                a = _tile(operator, i, j, dim, False, PARTS).to(tl.float64)
                b = _tile(operator + 1, i, j, dim, False, 2).to(tl.float64) if PARTS == 2 else 0.0
                rows += (a * a + b * b) * tl.abs(tl.load(state + j * (dim + 1), j < dim, 0.0))[None, :]
                squares += a * a + b * b
        tl.store(out + i, tl.sum(rows, 1), i < dim)
        sizes += rows
    return tl.sum(sizes), tl.sum(squares)


@triton.jit
def is_impossible(chance: tl.tensor, reach: tl.tensor, squares: tl.tensor, margin: tl.tensor) -> tl.tensor:
    return chance < tl.minimum(squares * (64 * _ROUNDING), reach) * _ROUNDING + 8 * margin * reach + _TINY


@triton.jit
def _begin(state: tl.tensor, source: tl.tensor, offset: tl.tensor, dim: tl.tensor, PARTS: tl.constexpr) -> None:
    area = dim * dim
    for first in range(0, area, _RUN):
        at = first + tl.arange(0, _RUN)
        entries = tl.full((_RUN,), 0, state.dtype.element_ty)
        if source is not None:
            entries = _entries(source + offset, at, at < area, dim, PARTS).to(state.dtype.element_ty)
        tl.store(state + at, entries, at < area)
    tl.debug_barrier()


@kernel
def scan_fwd_kernel(
    start: tl.tensor,
    kraus: tl.tensor,
    inputs: tl.tensor,
    outcomes: tl.tensor,
    mask: tl.tensor,
    halves: tl.tensor,
    reaches: tl.tensor,
    last: tl.tensor,
    states: tl.tensor,
    logarithms: tl.tensor,
    inverses: tl.tensor,
    tokens: tl.int64,
    symbols: tl.int64,
    count: tl.int64,
    dim: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """After each step it adds an input or, where there are outcomes, scales the state to trace one."""
    area = dim * dim
    state, size = last + program() * area, PARTS * count * area
    _begin(state, start, program() * area, dim, PARTS)
    for time in range(0, tokens):
        token = program() * tokens + time
        symbol, live = locate(outcomes, mask, token, time < tokens, symbols)
        operators, trace = kraus, tl.full((), 1, last.dtype.element_ty)
        if outcomes is not None:
            operators += symbol * size
            reach, squares = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)
            if live:
                reach, squares = _reach(state, operators, reaches + program() * dim, count, dim, PARTS, BLOCK)
        if live:
            trace = _step(state, operators, halves + program() * size, count, dim, False, PARTS, BLOCK)
        if outcomes is not None:
            margin = tl.where(live, count + dim, 0).to(tl.float64) * MARGIN
            trace += margin * (trace + reach)
            impossible = is_impossible(trace, reach, squares, margin)
            inverse = tl.where(impossible, 0.0, 1.0 / trace)
            tl.store(logarithms + token, tl.where(impossible, -float("inf"), tl.log(trace.to(tl.float32))))
            if inverses is not None:
                tl.store(inverses + token, inverse)
        for first in range(0, area, _RUN):
            at = first + tl.arange(0, _RUN)
            entries = tl.load(state + at, at < area, 0.0)
            if outcomes is not None:
                diagonal = only_if((at % (dim + 1) == 0) & (at < area), live)
                added = margin * (entries + tl.load(reaches + program() * dim + at // (dim + 1), diagonal, 0.0))
                entries = tl.where(diagonal, entries + added, entries) * inverse
            else:
                entries += _entries(inputs + token * area, at, only_if(at < area, live), dim, PARTS)
            tl.store(state + at, entries, at < area)
            if states is not None:
                tl.store(states + token * area + at, entries, at < area)
        tl.debug_barrier()


@kernel
def scan_bwd_kernel(
    upstream: tl.tensor,
    last_upstream: tl.tensor,
    kraus: tl.tensor,
    outcomes: tl.tensor,
    mask: tl.tensor,
    states: tl.tensor,
    inverses: tl.tensor,
    halves: tl.tensor,
    start_gradient: tl.tensor,
    inputs_gradient: tl.tensor,
    tokens: tl.int64,
    symbols: tl.int64,
    count: tl.int64,
    dim: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Carry the state's gradient back to the start, and keep the halves of every step that counts."""
    area = dim * dim
    pull, size = start_gradient + program() * area, PARTS * count * area
    _begin(pull, last_upstream, program() * area, dim, PARTS)
    for time in range(0, tokens):
        token = (program() + 1) * tokens - 1 - time
        symbol, live = locate(outcomes, mask, token, time < tokens, symbols)
        operators = kraus
        if outcomes is not None:
            operators += symbol * size
            inverse, along = tl.load(inverses + token), tl.full((_RUN,), 0, tl.float64)
            for first in range(0, area, _RUN):
                at = first + tl.arange(0, _RUN)
                along += tl.load(pull + at, at < area, 0.0) * tl.load(states + token * area + at, at < area, 0.0)
            of_trace = tl.where(live, tl.load(upstream + token).to(tl.float64) - tl.sum(along), 0.0)
            tl.debug_barrier()
        for first in range(0, area, _RUN):
            at = first + tl.arange(0, _RUN)
            entries = tl.load(pull + at, at < area, 0.0)
            if outcomes is not None:  # what reaches an impossible outcome may well be NaN
                entries += tl.where(at % (dim + 1) == 0, of_trace, 0.0)
                entries = tl.where(inverse == 0, 0.0, entries * inverse)
            else:
                entries += _entries(upstream + token * area, at, at < area, dim, PARTS)
            tl.store(pull + at, entries, at < area)
            if inputs_gradient is not None:
                tl.store(inputs_gradient + token * area + at, tl.where(live, entries, 0.0), at < area)
        tl.debug_barrier()
        if live:
            _step(pull, operators, halves + token * size, count, dim, True, PARTS, BLOCK)


@kernel
def scan_kraus_bwd_kernel(
    halves: tl.tensor,
    start: tl.tensor,
    states: tl.tensor,
    mask: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    steps: tl.int64,
    tokens: tl.int64,
    symbols: tl.int64,
    count: tl.int64,
    parts: tl.int64,
    dim: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program sums one tile of one operator's gradient over one part of the steps that have its symbol."""
    DEPTH: tl.constexpr = 1 if states.dtype.element_ty == tl.float64 else 16
    area, tiles, local, depth = dim * dim, tl.cdiv(dim, BLOCK), tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    tile, matrix = tl.program_id(0) % (tiles * tiles), program() // (tiles * tiles)
    i, left, part = tile // tiles * BLOCK + local, tile % tiles * BLOCK, matrix // count // symbols
    begin, end = 0 * steps, steps
    if bounds is not None:
        begin, end = tl.load(bounds + matrix // count % symbols), tl.load(bounds + matrix // count % symbols + 1)
    zero = tl.full((BLOCK, BLOCK), 0, states.dtype.element_ty)
    x, y = zero, zero
    for slot in range(begin + part, end, parts):
        token, live = locate(order, mask, slot, slot < end, steps)
        if live:
            half = halves + PARTS * (token * count + matrix % count) * area
            before = start + token // tokens * area
            if token % tokens != 0:
                before = states + (token - 1) * area
            for first in range(0, dim, DEPTH):
                a, j = _tile(half, i, first + depth, dim, True), left + local
                if PARTS == 2:
                    b = _tile(half + area, i, first + depth, dim, True)
                    x, y = _times_state(x, y, a, -b, before, first + depth, j, dim)
                else:  # S + Sᵀ, since a start need not be symmetric
                    twice = _tile(before, first + depth, j, dim, False) + _tile(before, first + depth, j, dim, True)
                    x = _add_product(a, twice, x)
    store_numbers(out, matrix * dim + i, i < dim, left, dim, x.to(tl.float32), y.to(tl.float32), PARTS)


def scan_forward(call: Call, last: Tensor, states: Tensor | None) -> None:
    """The forward pass of either scan."""
    inputs, outcomes, inverses = [getattr(call, name, None) for name in ("inputs", "outcomes", "inverses")]
    halves = last.new_empty(call.batch, call.branches, parts_of(call.kraus), call.dim, call.dim)
    reaches = None if outcomes is None else last.new_empty(call.batch, call.dim)
    tensors = call.start, call.kraus, inputs, outcomes, call.mask, halves, reaches, last, states
    sizes = (
        call.tokens,
        getattr(call, "symbols", 1),
        call.branches,
        call.dim,
        parts_of(call.kraus),
        fitted(call.dim, 32),
    )
    launch(scan_fwd_kernel, call.batch, _OPTIONS, *tensors, None if outcomes is None else call.result, inverses, *sizes)


def scan_backward(call: Call, states: Tensor) -> None:
    """The backward pass of either scan."""
    names = "outcomes", "inverses", "last_gradient", "inputs_gradient"
    outcomes, inverses, of_last, of_inputs = [getattr(call, name, None) for name in names]
    steps, symbols, block = call.batch * call.tokens, getattr(call, "symbols", 1), fitted(call.dim, 32)
    halves, sizes = (
        states.new_empty(steps, call.branches, parts_of(call.kraus), call.dim, call.dim),
        (call.tokens, symbols, call.branches),
    )
    of_start = torch.empty_like(call.start) if call.start_gradient is None else call.start_gradient
    constants = call.dim, parts_of(call.kraus), block
    tensors = call.result_gradient, of_last, call.kraus, outcomes, call.mask, states, inverses, halves
    launch(scan_bwd_kernel, call.batch, _OPTIONS, *tensors, of_start, of_inputs, *sizes, *constants)
    if call.kraus_gradient is None:
        return
    chosen: tuple[Tensor | None, ...] = call.mask, None, None
    if outcomes is not None:
        chosen = None, *sort_by_row(fill_keys(outcomes, call.mask, None, steps, symbols), symbols)[1:]
    tiles = symbols * call.branches * cdiv(call.dim, block) ** 2
    parts = max(min(PROGRAMS // tiles, steps // 16), 1)
    out = call.kraus_gradient if parts == 1 else call.kraus.new_empty(parts, *call.kraus.shape)
    operands = halves, call.start, states, *chosen, out
    launch(scan_kraus_bwd_kernel, parts * tiles, _OPTIONS, *operands, steps, *sizes, parts, *constants)
    if parts > 1:
        torch.sum(out, 0, out=call.kraus_gradient)
