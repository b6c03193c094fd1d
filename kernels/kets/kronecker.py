"""Products unit(x) ⊗ unit(y), which may pass a gate, as kets or as an operand of `matmul`; and the adjoint."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, fitted, floats, kernel, launch, limits, parts_of
from qlayers.kernels.common.numerics import UNIT_SCALE, reciprocal
from qlayers.kernels.common.sort_padding import Order, ket_at
from qlayers.kernels.common.split_reduce import few_terms
from qlayers.kernels.common.tiles import alternate_columns, load_numbers, program, store_halves, store_numbers
from qlayers.kernels.kets.normalize_bwd import normalize_backward


class Factors(NamedTuple):
    kets: tuple[Tensor, ...]
    norms: tuple[Tensor, ...]
    dims: tuple[int, ...]


@triton.jit
def _entries(
    kets: tl.tensor,
    norms: tl.tensor,
    row: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    dim: tl.tensor,
    PARTS: tl.constexpr,
) -> Any:
    pointers = kets + PARTS * ((row * dim)[:, None] + index[None, :])
    norm = tl.load(norms + row)[:, None]
    inside, inverse = inside & (norm != 0), reciprocal(norm)  # a masked ket may hold NaN
    x = tl.load(pointers, inside, 0.0) * inverse
    return x, tl.load(pointers + 1, inside, 0.0) * inverse if PARTS == 2 else tl.full(x.shape, 0, tl.float32)


@triton.jit
def _products(
    first: tl.tensor,
    second: tl.tensor,
    first_norms: tl.tensor,
    second_norms: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    dim: tl.tensor,
    second_dim: tl.tensor,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> Any:
    column = start + tl.arange(0, BLOCK)
    inside = (row < rows)[:, None] & (column < dim * second_dim)[None, :]
    row = tl.minimum(row, rows - 1)
    a, b = _entries(first, first_norms, row, column // second_dim, inside, dim, PARTS)
    x, y = _entries(second, second_norms, row, column % second_dim, inside, second_dim, PARTS)
    # The padding must be zero even where a norm is NaN.
    return tl.where(inside, a * x - b * y, 0.0), tl.where(inside, a * y + b * x, 0.0) if PARTS == 2 else y


@triton.jit
def _unit_gate(
    gate: tl.tensor, gate_norms: tl.tensor, start: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, PARTS: tl.constexpr
) -> Any:
    zero = tl.arange(0, 1).to(tl.int64)
    x, y = load_numbers(gate, zero, zero == 0, start, width, BLOCK, PARTS)
    inverse = reciprocal(tl.load(gate_norms))
    return x * inverse, y * inverse if PARTS == 2 else y


@kernel
def kronecker_fwd_kernel(
    first: tl.tensor,
    second: tl.tensor,
    first_norms: tl.tensor,
    second_norms: tl.tensor,
    gate: tl.tensor,
    gate_norms: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    slots: tl.int64,
    rows: tl.int64,
    dim: tl.tensor,
    second_dim: tl.tensor,
    pitch: tl.tensor,
    PLANES: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(pitch, PARTS * BLOCK)
    row = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    ket = ket_at(order, slots, row)
    real, imaginary = _products(
        first, second, first_norms, second_norms, ket, rows, start, dim, second_dim, BLOCK, PARTS
    )
    if gate is not None:
        x, y = _unit_gate(gate, gate_norms, start, dim * second_dim, BLOCK, PARTS)
        real, imaginary = real * x - imaginary * y, real * y + imaginary * x
    if PLANES:
        tile = alternate_columns(real, imaginary) if PARTS == 2 else real
        store_halves(out, row, row < rows, PARTS * start, pitch, tile * UNIT_SCALE, SPLIT)
    else:
        store_numbers(out, row, row < rows, start, dim * second_dim, real, imaginary, PARTS)


@kernel
def kronecker_gate_bwd_kernel(
    first: tl.tensor,
    second: tl.tensor,
    first_norms: tl.tensor,
    second_norms: tl.tensor,
    gate: tl.tensor,
    gate_norms: tl.tensor,
    joint: tl.tensor,
    terms: tl.tensor,
    rows: tl.int64,
    span: tl.int64,
    dim: tl.tensor,
    second_dim: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Take the gradient `joint` back through the gate, in place. Each span of rows gives a term of the unit gate's."""
    width = dim * second_dim
    term, start = program() // tl.cdiv(width, BLOCK), tl.program_id(0) % tl.cdiv(width, BLOCK) * BLOCK
    x, y = _unit_gate(gate, gate_norms, start, width, BLOCK, PARTS)
    real = tl.full((ROWS, BLOCK), 0, tl.float32)
    imaginary = tl.full((ROWS, BLOCK), 0, tl.float32)
    for top in range(term * span, tl.minimum((term + 1) * span, rows), ROWS):
        row = top + tl.arange(0, ROWS).to(tl.int64)
        u, v = load_numbers(joint, row, row < rows, start, width, BLOCK, PARTS)
        a, b = _products(first, second, first_norms, second_norms, row, rows, start, dim, second_dim, BLOCK, PARTS)
        real, imaginary = real + (u * a + v * b), imaginary + (v * a - u * b)
        tl.debug_barrier()
        store_numbers(joint, row, row < rows, start, width, u * x + v * y, v * x - u * y, PARTS)
    one = term + tl.arange(0, 1)
    store_numbers(terms, one, one >= 0, start, width, tl.sum(real, 0)[None, :], tl.sum(imaginary, 0)[None, :], PARTS)


@kernel
def kronecker_bwd_kernel(
    joint: tl.tensor,
    other: tl.tensor,
    other_norms: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    dim: tl.tensor,
    second_dim: tl.tensor,
    KEEP_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Contract one axis of each `[dim, second_dim]` matrix with the conjugate of the other factor."""
    KEPT: tl.constexpr = HEIGHT if KEEP_FIRST else WIDTH
    SUMMED: tl.constexpr = WIDTH if KEEP_FIRST else HEIGHT
    kept_dim, summed_dim = dim if KEEP_FIRST else second_dim, second_dim if KEEP_FIRST else dim
    blocks = tl.cdiv(kept_dim, KEPT)
    row = program() // blocks * ROWS + tl.arange(0, ROWS)
    kept = tl.program_id(0) % blocks * KEPT
    live = row < rows
    norm = tl.load(other_norms + row, live, 0.0)
    inverse = reciprocal(norm)[:, None]
    real = tl.full((ROWS, HEIGHT, WIDTH), 0, tl.float32)
    imaginary = tl.full((ROWS, HEIGHT, WIDTH), 0, tl.float32)
    for summed in range(0, summed_dim, SUMMED):
        i = (kept if KEEP_FIRST else summed) + tl.arange(0, HEIGHT)
        line = tl.reshape(row[:, None] * dim + i[None, :], (ROWS * HEIGHT,))
        inside = tl.reshape(live[:, None] & (i < dim)[None, :], (ROWS * HEIGHT,))
        a, b = load_numbers(joint, line, inside, summed if KEEP_FIRST else kept, second_dim, WIDTH, PARTS)
        a, b = tl.reshape(a, (ROWS, HEIGHT, WIDTH)), tl.reshape(b, (ROWS, HEIGHT, WIDTH))
        x, y = load_numbers(other, row, norm != 0, summed, summed_dim, SUMMED, PARTS)
        x, y = x * inverse, y * inverse if PARTS == 2 else y
        x, y = tl.expand_dims(x, 1 if KEEP_FIRST else 2), tl.expand_dims(y, 1 if KEEP_FIRST else 2)
        real, imaginary = real + (a * x + b * y), imaginary + (b * x - a * y)
    AXIS: tl.constexpr = 2 if KEEP_FIRST else 1
    store_numbers(out, row, live, kept, kept_dim, tl.sum(real, AXIS), tl.sum(imaginary, AXIS), PARTS)


def kronecker(
    factors: Factors,
    out: Tensor,
    gate: Tensor | None = None,
    gate_norm: Tensor | None = None,
    order: Order | None = None,
) -> Tensor:
    """Fill and return `out`, which is kets `[rows, D]` or planes."""
    rows, planes = out.shape[0], out.dtype == torch.float16
    parts = parts_of(factors.kets[0])
    pitch = out.shape[-1] * (1 if planes else parts)
    block = fitted(pitch // parts, 256)
    programs = cdiv(rows, 1024 // block) * cdiv(pitch, parts * block)
    sizes = rows, *factors.dims, pitch, planes, planes and out.shape[1] == 2, 1024 // block, block, parts
    launch(
        kronecker_fwd_kernel,
        programs,
        Options(),
        *factors.kets,
        *factors.norms,
        gate,
        gate_norm,
        out,
        *(order or (factors.norms[0], 0)),
        *sizes,
    )
    return out


def pull_back_gate(call: Call, factors: Factors, gate_norm: Tensor, joint: Tensor) -> None:
    """Fill the gate's gradient if it is wanted, and leave in `joint` that of the products before the gate."""
    (rows, width), parts = joint.shape, parts_of(joint)
    blocks = cdiv(width, 32)
    span = max(cdiv(rows, 16 * max(4 * limits(joint.device).processors // blocks, 1)), 4) * 16
    terms = floats(joint, cdiv(rows, span), parts * width)
    tensors = *factors.kets, *factors.norms, call.gate, gate_norm, joint, terms
    launch(
        kronecker_gate_bwd_kernel,
        terms.shape[0] * blocks,
        Options(),
        *tensors,
        rows,
        span,
        *factors.dims,
        16,
        32,
        parts,
    )
    if call.gate_gradient is not None:
        terms = few_terms(terms)
        normalize_backward(
            call.gate, gate_norm, terms, 1, width, call.gate_gradient, "summed", count=terms.shape[0], real=parts == 1
        )


def pull_back_factors(call: Call, factors: Factors, joint: Tensor, gain: float, mask: Tensor | None = None) -> None:
    """Fill the gradients of `first` and `second` that are wanted, given that of their products."""
    (kets, norms, dims), rows = factors, joint.shape[0]
    tile = fitted(dims[0], 32), fitted(dims[1], 32)
    tile_rows = 1024 // (tile[0] * tile[1])
    options = Options(maxnreg=128)  # left to choose, the assembler may spill
    for kept, out in enumerate((call.first_gradient, call.second_gradient)):
        if out is not None:
            programs = cdiv(rows, tile_rows) * cdiv(dims[kept], tile[kept])
            sizes = rows, *dims, kept == 0, tile_rows, *tile, parts_of(out)
            launch(kronecker_bwd_kernel, programs, options, joint, kets[1 - kept], norms[1 - kept], out, *sizes)
            normalize_backward(
                kets[kept], norms[kept], out, rows, dims[kept], out, gain=gain, mask=mask, real=not out.is_complex()
            )
