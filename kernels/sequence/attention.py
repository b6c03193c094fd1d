"""What both passes of attention share: tiles of scores, and sums over them.

A program owns a block of queries or of keys, and meets those of the other side a block at a time. Rows that are no
wider than a tile stay in registers, as do their sums. Wider ones are read in pieces, and their sums grow in the
program's own rows of the output, so that no score is computed twice.
"""

from typing import Any

import triton
import triton.language as tl

from qlayers.kernels.common.numerics import UNIT_INVERSE, UNIT_SCALE, halves, product, reciprocal, scale_and_inverse
from qlayers.kernels.common.tiles import alternate_columns, load, only_if, parts, store


@triton.jit
def _scaled_halves(x: tl.tensor, AXIS: tl.constexpr, BOUNDED: tl.constexpr) -> Any:
    if BOUNDED:
        scale, inverse = UNIT_SCALE, UNIT_INVERSE
    else:
        scale, inverse = scale_and_inverse(tl.max(tl.abs(x), AXIS, keep_dims=True))
    high, low = halves(x * scale)
    return high, low, inverse


@triton.jit
def multiply(
    a: tl.tensor, b: tl.tensor, A_BOUNDED: tl.constexpr, B_BOUNDED: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """The product of float32 tiles. One that is bounded has no entry above one, and needs no scale to be found."""
    a_high, a_low, a_inverse = _scaled_halves(a, 1, A_BOUNDED)
    b_high, b_low, b_inverse = _scaled_halves(b, 0, B_BOUNDED)
    return product(a_high, a_low, b_high, b_low, SPLIT) * a_inverse * b_inverse


@triton.jit
def read(
    matrix: tl.tensor,
    norms: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A tile of the rows from `row` on, which are at length one if they have norms."""
    tile = load(matrix + row * width, tl.arange(0, live.shape[0]), live, start, width, BLOCK)
    if norms is not None:
        tile *= reciprocal(numbers(norms, row, live))[:, None]
    return tile


@triton.jit
def numbers(vector: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(vector + row + tl.arange(0, live.shape[0]), live, 0)


@triton.jit
def put(vector: tl.tensor, row: tl.tensor, live: tl.tensor, values: tl.tensor) -> None:
    tl.store(vector + row + tl.arange(0, live.shape[0]), values, live)


@triton.jit
def keys_at(bias: tl.tensor, mask: tl.tensor, row: tl.tensor, inside: tl.tensor) -> Any:
    """Whether each key counts, and what it adds to its logits."""
    live = inside if mask is None else numbers(mask, row, inside) != 0
    added = tl.full(inside.shape, 0, tl.float32) if bias is None else numbers(bias, row, live)
    return live & (added != -float("inf")), added


@triton.jit
def keys_end(bias: tl.tensor, mask: tl.tensor, origin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Where the keys that count end, sought from behind."""
    found = end
    if bias is not None or mask is not None:
        found, local = end * 0, tl.arange(0, 128)
        while end > found:
            end -= 128
            last = tl.max(tl.where(keys_at(bias, mask, origin + end, local >= -end)[0], local + 1, 0))
            found = tl.where(last > 0, end + last, found)
    return found


@triton.jit
def _products(a: tl.tensor, b: tl.tensor, COMPLEX: tl.constexpr, UNIT: tl.constexpr, SPLIT: tl.constexpr) -> Any:
    if COMPLEX:
        ax, ay = parts(a)
        bx, by = parts(b)
        bx, by = tl.trans(bx), tl.trans(by)
        real = multiply(ax, bx, UNIT, UNIT, SPLIT) + multiply(ay, by, UNIT, UNIT, SPLIT)
        imaginary = multiply(ay, bx, UNIT, UNIT, SPLIT) - multiply(ax, by, UNIT, UNIT, SPLIT)
    else:
        real = multiply(a, tl.trans(b), UNIT, UNIT, SPLIT)
        imaginary = real
    return real, imaginary


@triton.jit
def products(
    held: tl.tensor,
    ours: tl.tensor,
    our_norms: tl.tensor,
    our_row: tl.tensor,
    our_live: tl.tensor,
    theirs: tl.tensor,
    their_norms: tl.tensor,
    their_row: tl.tensor,
    their_live: tl.tensor,
    width: tl.tensor,
    COMPLEX: tl.constexpr,
    WIDE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Any:
    """Both parts of ⟨theirs|ours⟩ for every pair of rows, and the first tile of theirs. Ours is `held`."""
    BLOCK: tl.constexpr = held.shape[1]
    UNIT: tl.constexpr = our_norms is not None
    first = read(theirs, their_norms, their_row, their_live, 0, width, BLOCK)
    if WIDE:
        real = tl.full((our_live.shape[0], their_live.shape[0]), 0, tl.float32)
        imaginary = real
        for start in range(0, width, BLOCK):
            a = read(ours, our_norms, our_row, our_live, start, width, BLOCK)
            b = read(theirs, their_norms, their_row, their_live, start, width, BLOCK)
            x, y = _products(a, b, COMPLEX, UNIT, SPLIT)
            real, imaginary = real + x, imaginary + y
    else:
        real, imaginary = _products(held, first, COMPLEX, UNIT, SPLIT)
    return real, imaginary, first


@triton.jit
def scores_of(real: tl.tensor, imaginary: tl.tensor, SQUARED: tl.constexpr, COMPLEX: tl.constexpr) -> tl.tensor:
    scores = real * real if SQUARED else real
    return tl.fma(imaginary, imaginary, scores) if COMPLEX else scores


@triton.jit
def _weighed(
    real: tl.tensor,
    imaginary: tl.tensor,
    tile: tl.tensor,
    WEIGHTS: tl.constexpr,
    UNIT: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    if imaginary is None:
        total = multiply(real, tile, WEIGHTS, UNIT, SPLIT)
    else:
        x, y = parts(tile)
        total = alternate_columns(
            multiply(real, x, WEIGHTS, UNIT, SPLIT) - multiply(imaginary, y, WEIGHTS, UNIT, SPLIT),
            multiply(real, y, WEIGHTS, UNIT, SPLIT) + multiply(imaginary, x, WEIGHTS, UNIT, SPLIT),
        )
    return total


@triton.jit
def accumulate(
    total: tl.tensor,
    out: tl.tensor,
    our_row: tl.tensor,
    inside: tl.tensor,
    kept: tl.tensor,
    fresh: tl.tensor,
    real: tl.tensor,
    imaginary: tl.tensor,
    first: tl.tensor,
    theirs: tl.tensor,
    their_norms: tl.tensor,
    their_row: tl.tensor,
    their_live: tl.tensor,
    width: tl.tensor,
    WEIGHTS: tl.constexpr,
    WIDE: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    """Our sums times `kept`, plus their rows times real + i imaginary, which if `WEIGHTS` are at most one.

    Wide sums lie in `out`, which is not read while it is `fresh`.
    """
    BLOCK: tl.constexpr = total.shape[1]
    UNIT: tl.constexpr = their_norms is not None
    if WIDE:
        for start in range(0, width, BLOCK):
            tile = read(theirs, their_norms, their_row, their_live, start, width, BLOCK)
            sums = read(out, None, our_row, only_if(inside, fresh == 0), start, width, BLOCK) * kept
            sums += _weighed(real, imaginary, tile, WEIGHTS, UNIT, SPLIT)
            tl.debug_barrier()  # another thread may write what this one has read, and read what it has written
            store(out + our_row * width, tl.arange(0, inside.shape[0]), inside, start, width, sums)
        tl.debug_barrier()
    else:
        total = total * kept + _weighed(real, imaginary, first, WEIGHTS, UNIT, SPLIT)
    return total


@triton.jit
def finish(
    total: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    live: tl.tensor,
    factor: tl.tensor,
    kets: tl.tensor,
    norms: tl.tensor,
    along: tl.tensor,
    width: tl.tensor,
    WIDE: tl.constexpr,
) -> None:
    """Write the sums times a factor, and zeros for rows that are not `live`.

    With norms, they are gradients of unit kets that have so much `along` those, and become gradients of the kets.
    """
    BLOCK: tl.constexpr = total.shape[1]
    for start in range(0, width if WIDE else 1, BLOCK):
        sums = read(out, None, row, live, start, width, BLOCK) if WIDE else total
        if norms is not None:
            sums -= along[:, None] * read(kets, norms, row, live, start, width, BLOCK)
            sums *= reciprocal(numbers(norms, row, live))[:, None]
        if WIDE:
            tl.debug_barrier()
        store(
            out + row * width,
            tl.arange(0, inside.shape[0]),
            inside,
            start,
            width,
            tl.where(live[:, None], sums * factor, 0.0),
        )
