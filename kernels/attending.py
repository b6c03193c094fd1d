"""What both passes of attention share: tiles of scores, and sums over them.

A program owns a block of queries or of keys, and meets those of the other side a block at a time. Rows that are no
wider than a tile stay in registers, as do their sums. Wider ones are read in pieces, and their sums grow in the
program's own rows of the output, so that no score is computed twice.
"""

from typing import Any

import triton
import triton.language as tl

from qlayers.kernels.numerics import UNIT_INVERSE, UNIT_SCALE, halves, product, reciprocal, scale_and_inverse
from qlayers.kernels.tiles import alternate_columns, load, locate, parts, store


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
def turned(kets: tl.tensor) -> tl.tensor:
    """Times i."""
    x, y = parts(kets)
    return alternate_columns(-y, x)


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
    """A tile of rows, which are at length one if they have norms."""
    tile = load(matrix, row, live, start, width, BLOCK)
    if norms is not None:
        tile *= reciprocal(tl.load(norms + row, live, 0.0))[:, None]
    return tile


@triton.jit
def keys_at(bias: tl.tensor, mask: tl.tensor, row: tl.tensor, inside: tl.tensor) -> Any:
    """Whether each key counts, and what it adds to its logits."""
    live = locate(None, mask, row, inside, 0)[1]
    added = tl.full(row.shape, 0, tl.float32) if bias is None else tl.load(bias + row, live, 0.0)
    return live & (added != -float("inf")), added


@triton.jit
def keys_end(bias: tl.tensor, mask: tl.tensor, origin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Where the keys that count end, sought from behind."""
    found = end
    if bias is not None or mask is not None:
        found, back = end * 0, tl.arange(0, 128)
        while end > found:
            gap = tl.min(tl.where(keys_at(bias, mask, origin + end - 1 - back, back < end)[0], back, 128))
            found, end = tl.where(gap < 128, end - gap, found), end - 128
    return found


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
    real = tl.full((our_row.shape[0], their_row.shape[0]), 0, tl.float32)
    imaginary = real
    if WIDE:
        for start in range(0, width, BLOCK):
            a = read(ours, our_norms, our_row, our_live, start, width, BLOCK)
            b = read(theirs, their_norms, their_row, their_live, start, width, BLOCK)
            real += multiply(a, tl.trans(b), UNIT, UNIT, SPLIT)
            if COMPLEX:
                imaginary += multiply(a, tl.trans(turned(b)), UNIT, UNIT, SPLIT)
    else:
        real = multiply(held, tl.trans(first), UNIT, UNIT, SPLIT)
        if COMPLEX:
            imaginary = multiply(held, tl.trans(turned(first)), UNIT, UNIT, SPLIT)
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
    total = multiply(real, tile, WEIGHTS, UNIT, SPLIT)
    if imaginary is not None:
        total += multiply(imaginary, turned(tile), WEIGHTS, UNIT, SPLIT)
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
            sums = load(out, our_row, inside & (fresh == 0), start, width, BLOCK) * kept
            sums += _weighed(real, imaginary, tile, WEIGHTS, UNIT, SPLIT)
            tl.debug_barrier()  # another thread may write what this one has read, and read what it has written
            store(out, our_row, inside, start, width, sums)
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
        sums = load(out, row, live, start, width, BLOCK) if WIDE else total
        if norms is not None:
            sums -= along[:, None] * read(kets, norms, row, live, start, width, BLOCK)
            sums *= reciprocal(tl.load(norms + row, live, 0.0))[:, None]
        if WIDE:
            tl.debug_barrier()
        store(out, row, inside, start, width, tl.where(live[:, None], sums * factor, 0.0))
