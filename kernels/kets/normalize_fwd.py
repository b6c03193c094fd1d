"""Norms of kets, and unit kets laid out as operands of float16 matrix products."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, floats, kernel, launch, parts_of, row_tile
from qlayers.kernels.common.numerics import UNIT_SCALE, add_squares, no_squares, reciprocal, root, scale_and_inverse
from qlayers.kernels.common.tiles import alternate_columns, load, locate, parts, program, store_halves, there_and_back


def empty_planes(like: Tensor, rows: int, width: int, split: bool, multiple: int = 64) -> Tensor:
    """Room for float16 halves. Their writer pads each row with zeros, so that every load is aligned."""
    return like.new_empty(rows, 2 if split else 1, -(-width // multiple) * multiple, dtype=torch.float16)


class Packing(NamedTuple):
    """The constants of a tile of kets that are normalised and split into float16 planes."""

    rows: int
    block: int
    parts: int  # of each number
    split: bool = False  # whether there is a plane of low halves
    # For complex vectors, the parts of the kets ψ that they measure. Each v is then followed by i·v, so that the real
    # dot products of ψ with those two rows are ⟨v|ψ⟩. A real ψ needs only their real parts.
    doubled_for: int = 0
    shortest: float = 0.0  # the norm that shorter rows are given


class Packings(NamedTuple):
    kets: Packing
    vectors: Packing  # that measure those kets


@functools.cache
def packing(dim: int, parts: int, vector_parts: int, split: bool) -> tuple[Packings, Options]:
    rows, block, options = row_tile(max(dim, 64 // parts))  # it must cover the padding
    of_vectors = Packing(rows, block, vector_parts, split, parts if vector_parts == 2 else 0)
    return Packings(Packing(rows, block, parts, split), of_vectors), options


@triton.jit
def pitch_of(width: tl.tensor) -> tl.tensor:
    """The length of the rows that `empty_planes` makes by default."""
    return tl.cdiv(width, 64) * 64


@triton.jit
def pack_tile(
    state: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    norms: tl.tensor,
    planes: tl.tensor,
    token: tl.tensor,
    inside: tl.tensor,
    dim: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Fill the norms of a tile of kets, and their planes at length one."""
    PARTS: tl.constexpr = TILE.parts
    BLOCK: tl.constexpr = TILE.block
    SPLIT: tl.constexpr = TILE.split
    pitch = pitch_of((TILE.doubled_for if TILE.doubled_for > 0 else PARTS) * dim)
    blocks = tl.cdiv(dim, BLOCK)
    exponent, squares = no_squares(row.shape[0])
    for step in range(blocks if planes is None else 2 * blocks - 1):
        start = there_and_back(step, blocks, PARTS * BLOCK)
        tile = load(state, row, live, start, PARTS * dim, PARTS * BLOCK)
        if step < blocks:
            exponent, squares = add_squares(exponent, squares, tile)
        if planes is not None:  # noqa: SIM102 (decided when compiling, unlike the next)
            if step >= blocks - 1:
                tile = tile * reciprocal(root(exponent, squares))[:, None] * UNIT_SCALE
                if TILE.doubled_for == 1:
                    x, y = parts(tile)
                    half = there_and_back(step, blocks, BLOCK)
                    store_halves(planes, 2 * token, inside, half, pitch, x, SPLIT)
                    store_halves(planes, 2 * token + 1, inside, half, pitch, -y, SPLIT)
                elif TILE.doubled_for == 2:
                    x, y = parts(tile)
                    store_halves(planes, 2 * token, inside, start, pitch, tile, SPLIT)
                    store_halves(planes, 2 * token + 1, inside, start, pitch, alternate_columns(-y, x), SPLIT)
                else:
                    store_halves(planes, token, inside, start, pitch, tile, SPLIT)
    if norms is not None:
        tl.store(norms + token, root(exponent, squares, TILE.shortest), inside)


@triton.jit
def pack_rows(
    state: tl.tensor,
    norms: tl.tensor,
    planes: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    dim: tl.tensor,
    TILE: tl.constexpr,
    mask: tl.tensor = None,
    ids: tl.tensor = None,
    table_rows: tl.tensor = 0,
) -> None:
    token = first + tl.arange(0, TILE.rows).to(tl.int64)
    row, live = locate(ids, mask, token, token < end, table_rows)
    pack_tile(state, row, live, norms, planes, token, token < end, dim, TILE)


@kernel
def pack_kets_kernel(
    state: tl.tensor,
    ids: tl.tensor,
    mask: tl.tensor,
    norms: tl.tensor,
    planes: tl.tensor,
    tokens: tl.int64,
    table_rows: tl.int64,
    dim: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    pack_rows(state, norms, planes, program() * TILE.rows, tokens, dim, TILE, mask, ids, table_rows)


@kernel
def scale_rows_kernel(
    matrix: tl.tensor,
    peaks: tl.tensor,
    planes: tl.tensor,
    rows: tl.int64,
    width: tl.tensor,
    pitch: tl.tensor,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program() * ROWS + tl.arange(0, ROWS)
    blocks = tl.cdiv(width, BLOCK)
    peak = tl.full((ROWS,), 0, tl.float32)
    for step in range(2 * blocks - 1):
        start = there_and_back(step, blocks, BLOCK)
        tile = load(matrix, row, row < rows, start, width, BLOCK)
        peak = tl.maximum(peak, tl.max(tl.abs(tile), 1))
        if step >= blocks - 1:
            store_halves(planes, row, row < rows, start, pitch, tile * scale_and_inverse(peak)[0][:, None], SPLIT)
    tl.store(peaks + row, peak, row < rows)


def scale_rows(matrix: Tensor, rows: int, width: int, split: bool) -> tuple[Tensor, Tensor]:
    """Return the planes of a real matrix, and the peaks that scale its rows."""
    tile_rows, block, options = row_tile(min(max(width, 64), 256))
    planes, peaks = empty_planes(matrix, rows, width, split), floats(matrix, rows)
    sizes = rows, width, planes.shape[2], split, tile_rows, block
    launch(scale_rows_kernel, cdiv(rows, tile_rows), options, matrix, peaks, planes, *sizes)
    return planes, peaks


def measure_norms(
    state: Tensor,
    ids: Tensor | None,
    mask: Tensor | None,
    norms: Tensor,
    tokens: int,
    table_rows: int,
    dim: int,
    shortest: float = 0.0,
) -> Tensor:
    """Fill and return the norm of each real or complex token. A masked one gets zero, which stands for the mask."""
    rows, block, options = row_tile(dim)
    sizes = tokens, table_rows, dim, Packing(rows, block, parts_of(state), shortest=shortest)
    launch(pack_kets_kernel, cdiv(tokens, rows), options, state, ids, mask, norms, None, *sizes)
    return norms


def norms_of(kets: Tensor, count: int, dim: int, mask: Tensor | None = None) -> Tensor:
    return measure_norms(kets, None, mask, floats(kets, count), count, 0, dim)


def pack_vectors(vectors: Tensor, split: bool) -> Tensor:
    """The planes of unit vectors, for kets of their own field. Complex ones are doubled."""
    (count, dim), parts = vectors.shape, parts_of(vectors)
    (_, tile), options = packing(dim, parts, parts, split)
    planes = empty_planes(vectors, parts * count, parts * dim, split)
    launch(pack_kets_kernel, cdiv(count, tile.rows), options, vectors, None, None, None, planes, count, 0, dim, tile)
    return planes
