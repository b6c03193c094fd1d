"""Partial sums added in a fixed order, in place of atomics."""

import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.common.numerics import clamped
from qlayers.kernels.common.sort_padding import Order, first_slot
from qlayers.kernels.common.tiles import load, program, store

FEW_TERMS = 16  # a kernel that reads so many adds them itself


@kernel
def sum_partials_kernel(
    partial: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    slots: tl.int64,
    rows: tl.int64,
    terms: tl.int64,
    tile: tl.int64,
    width: tl.tensor,
    CLAMP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = program() % blocks * BLOCK
    begin, end = first_slot(order, slots, row, terms), first_slot(order, slots, row + 1, terms)
    first = begin // tile
    count = tl.where((row < rows) & (end > begin), (end - 1) // tile - first + 1, 0)
    first += tl.where(tile > 1, row, 0)
    total = tl.full((ROWS, BLOCK), 0, tl.float32)
    for term in range(tl.max(count)):
        total += load(partial, first + term, term < count, start, width, BLOCK)
    store(out, row, row < rows, start, width, clamped(total) if CLAMP else total)


def sum_partials(
    partial: Tensor,
    out: Tensor,
    rows: int,
    terms: int,
    width: int,
    tile: int = 1,
    clamp: bool = False,
    order: Order | None = None,
) -> None:
    """Sum each `terms` consecutive rows into one, unless `partial` is `out` itself.

    Where tiles of `tile` rows were already summed, row r's share of tile t lies in row r + t of `partial`. The
    tiles' rows may have had another order.
    """
    block = fitted(width, 256)
    programs = 0 if partial is out else cdiv(rows, 1024 // block) * cdiv(width, block)
    launch(
        sum_partials_kernel,
        programs,
        Options(maxnreg=128),  # left to choose, the assembler may spill
        partial,
        out,
        *(order or (partial, 0)),
        rows,
        terms,
        tile,
        width,
        clamp,
        1024 // block,
        block,
    )


def few_terms(terms: Tensor) -> Tensor:
    return terms.sum(0, keepdim=True) if terms.shape[0] > FEW_TERMS else terms
