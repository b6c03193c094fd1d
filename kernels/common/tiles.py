"""Reading and writing tiles of row-major matrices. Rows are int64, and `live` says which of them may be touched."""

from typing import Any

import triton
import triton.language as tl

from qlayers.kernels.common.numerics import add_squares, halves, lifted, no_squares


@triton.jit
def program() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)


@triton.jit
def only_if(flags: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`flags & condition` for a scalar comparison, of which the interpreter of Triton 3.9 makes integers."""
    return tl.where(condition, flags, False)


@triton.jit
def load(
    matrix: tl.tensor, row: tl.tensor, live: tl.tensor, start: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    column = start + tl.arange(0, BLOCK)
    inside = live[:, None] & (column < width)[None, :]
    return tl.load(matrix + (row * width)[:, None] + column[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def store(
    matrix: tl.tensor, row: tl.tensor, live: tl.tensor, start: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    column = start + tl.arange(0, tile.shape[1])
    tl.store(matrix + (row * width)[:, None] + column[None, :], tile, live[:, None] & (column < width)[None, :])


@triton.jit
def gather_numbers(tensor: tl.tensor, places: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr = 2) -> Any:
    """The real and imaginary parts at a tile of places with two axes. The compiler drops the zeros of real numbers."""
    if PARTS == 2:
        pairs = tensor + 2 * places[:, :, None] + tl.arange(0, 2)[None, None, :]
        x, y = tl.split(tl.load(pairs, inside[:, :, None], 0.0))
    else:
        x, y = tl.load(tensor + places, inside, 0.0), tl.full(places.shape, 0, tl.float32)
    return x, y


@triton.jit
def scatter_numbers(
    tensor: tl.tensor, places: tl.tensor, inside: tl.tensor, re: tl.tensor, im: tl.tensor, PARTS: tl.constexpr = 2
) -> None:
    if PARTS == 2:
        tl.store(tensor + 2 * places[:, :, None] + tl.arange(0, 2)[None, None, :], tl.join(re, im), inside[:, :, None])
    else:
        tl.store(tensor + places, re, inside)


@triton.jit
def scatter(
    matrix: tl.tensor, row: tl.tensor, live: tl.tensor, start: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    """`store` for a large tile. In narrow strips, a thread needs the addresses of only a few rows."""
    if tile.shape[1] <= 32:
        store(matrix, row, live, start, width, tile)
    else:
        left, right = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
        scatter(matrix, row, live, start, width, left)
        scatter(matrix, row, live, start + tile.shape[1] // 2, width, right)


@triton.jit
def squares_of_rows(matrix: tl.tensor, row: tl.tensor, live: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> Any:
    exponent, squares = no_squares(row.shape[0])
    for start in range(0, width, BLOCK):
        exponent, squares = add_squares(exponent, squares, load(matrix, row, live, start, width, BLOCK))
    return exponent, squares


@triton.jit
def load_lifted(
    matrix: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    SHORTEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`load`, with rows that are too short lifted."""
    x = load(matrix, row, live, start, width, BLOCK)
    if SHORTEST > 0:
        exponent, squares = squares_of_rows(matrix, row, live, width, BLOCK)
        x = lifted(x, exponent, squares, SHORTEST)
    return x


@triton.jit
def parts(pairs: tl.tensor) -> Any:
    """The real and imaginary parts of a tile whose columns alternate between them."""
    return tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))


@triton.jit
def alternate_columns(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(first, second), (first.shape[0], 2 * first.shape[1]))


@triton.jit
def alternate_rows(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(first, second), (0, 2, 1)), (2 * first.shape[0], first.shape[1]))


@triton.jit
def load_complex(
    matrix: tl.tensor, row: tl.tensor, live: tl.tensor, start: tl.tensor, dim: tl.tensor, BLOCK: tl.constexpr
) -> Any:
    return parts(load(matrix, row, live, 2 * start, 2 * dim, 2 * BLOCK))


@triton.jit
def store_complex(
    matrix: tl.tensor, row: tl.tensor, live: tl.tensor, start: tl.tensor, dim: tl.tensor, x: tl.tensor, y: tl.tensor
) -> None:
    store(matrix, row, live, 2 * start, 2 * dim, alternate_columns(x, y))


@triton.jit
def load_numbers(
    matrix: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    dim: tl.tensor,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> Any:
    """The real and imaginary parts of numbers that have one part or two.

    The compiler drops products of two zeros and whatever is not stored, so real numbers get real arithmetic.
    """
    if PARTS == 2:
        x, y = load_complex(matrix, row, live, start, dim, BLOCK)
    else:
        x, y = load(matrix, row, live, start, dim, BLOCK), tl.full((row.shape[0], BLOCK), 0, tl.float32)
    return x, y


@triton.jit
def load_in_double(tensor: tl.tensor, places: tl.tensor, inside: tl.tensor, PARTS: tl.constexpr) -> Any:
    """The real and imaginary parts of the numbers at any places, in float64."""
    x = tl.load(tensor + PARTS * places, inside, 0.0).to(tl.float64)
    return x, tl.load(tensor + 2 * places + 1, inside, 0.0).to(tl.float64) if PARTS == 2 else 0.0


@triton.jit
def store_numbers(
    matrix: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    dim: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    store(matrix, row, live, PARTS * start, PARTS * dim, alternate_columns(x, y) if PARTS == 2 else x)


@triton.jit
def store_halves(
    planes: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    pitch: tl.tensor,
    tile: tl.tensor,
    SPLIT: tl.constexpr,
) -> None:
    """Write to planes `[rows, 2, pitch]` of high and low halves, or to `[rows, 1, pitch]` of high halves alone."""
    high, low = halves(tile)
    if SPLIT:
        store(planes, 2 * row, live, start, pitch, high)
        store(planes, 2 * row + 1, live, start, pitch, low)
    else:
        store(planes, row, live, start, pitch, high)


@triton.jit
def load_halves(
    planes: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    pitch: tl.tensor,
    BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> Any:
    column = start + tl.arange(0, BLOCK)
    inside = live[:, None] & (column < pitch)[None, :]
    pointers = planes + (row * pitch * (2 if SPLIT else 1))[:, None] + column[None, :]
    high = tl.load(pointers, inside, 0.0)
    return high, tl.load(pointers + pitch, inside, 0.0) if SPLIT else high


@triton.jit
def locate(
    ids: tl.tensor, mask: tl.tensor, token: tl.tensor, live: tl.tensor, table_rows: tl.tensor, padding: tl.tensor = -1
) -> Any:
    """The row that each token reads, and whether it may: not if it is masked, padding, or out of range."""
    if mask is not None:
        live = live & (tl.load(mask + token, live, 0) != 0)
    row = token
    if ids is not None:
        row = tl.load(ids + token, live, 0)
        live = live & (row >= 0) & (row < table_rows) & (row != padding)
    return row, live


@triton.jit
def live_end(norms: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The end of the tokens from `first` to `end` that count, sought from behind."""
    found, back = first, tl.arange(0, BLOCK)
    while end > found:
        gap = tl.min(tl.where(tl.load(norms + end - 1 - back, back < end - first, 0.0) != 0, back, BLOCK))
        found, end = tl.where(gap < BLOCK, end - gap, found), end - BLOCK
    return found


@triton.jit
def there_and_back(step: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The first column at each of 2 · blocks − 1 steps over a row: out to sum over it, and back to write it.

    The last block serves both ways, so a row of one block is read once.
    """
    return tl.multiple_of(tl.minimum(step, 2 * blocks - 2 - step) * BLOCK, BLOCK)


@triton.jit
def tile_pair(index: tl.tensor, tiles: tl.tensor) -> Any:
    """Two tile numbers, and whether they are new. Over tiles · (tiles // 2 + 1) indices each pair is new once."""
    first, offset = index // (tiles // 2 + 1), index % (tiles // 2 + 1)
    new = (2 * offset != tiles) | (first < offset)
    return first.to(tl.int32), ((first + offset) % tiles).to(tl.int32), new


@triton.jit
def _store_block(
    matrices: tl.tensor,
    matrix: tl.tensor,
    live: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    dim: tl.tensor,
    real: tl.tensor,
    imaginary: tl.tensor,
    PACKED: tl.constexpr,
) -> None:
    side: tl.constexpr = real.shape[1]
    PARTS: tl.constexpr = 1 if PACKED else 2
    tile = real + imaginary if PACKED else tl.reshape(tl.join(real, imaginary), (real.shape[0], side, 2 * side))
    i, j = (top + tl.arange(0, side))[None, :, None], (PARTS * left + tl.arange(0, PARTS * side))[None, None, :]
    within = matrices + i.to(tl.int64) * (PARTS * dim) + j
    inside = live[:, None, None] & ((i < dim) & (j < PARTS * dim))
    tl.store(within + (matrix * dim * (PARTS * dim))[:, None, None], tile, inside)


@triton.jit
def store_hermitian(
    matrices: tl.tensor,
    matrix: tl.tensor,
    live: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    dim: tl.tensor,
    real: tl.tensor,
    imaginary: tl.tensor,
    PACKED: tl.constexpr,
) -> None:
    """Write square blocks `[matrices, side, side]` and their mirror images, as complex numbers or packed as Re + Im."""
    mirrored_real, mirrored_imaginary = tl.permute(real, (0, 2, 1)), -tl.permute(imaginary, (0, 2, 1))
    if top == left:  # the mean with its mirror image makes a diagonal block exactly Hermitian
        real, imaginary = 0.5 * real + 0.5 * mirrored_real, 0.5 * imaginary + 0.5 * mirrored_imaginary
    else:
        _store_block(matrices, matrix, live, left, top, dim, mirrored_real, mirrored_imaginary, PACKED)
    _store_block(matrices, matrix, live, top, left, dim, real, imaginary, PACKED)
