"""Hermitian matrices, complex or as the one real matrix S = Re ρ + Im ρ, for which tr(ρ A) = ⟨S, S_A⟩."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.common.numerics import scale_and_inverse
from qlayers.kernels.common.row_absmax import row_peaks
from qlayers.kernels.common.tiles import load, load_complex, program, store, store_complex, store_halves
from qlayers.kernels.kets.normalize_fwd import empty_planes


@triton.jit
def own_tile(tiles: tl.tensor, BLOCK: tl.constexpr) -> Any:
    tiles = tiles.to(tl.int32)
    return program() // tiles // tiles, tl.program_id(0) // tiles % tiles * BLOCK, tl.program_id(0) % tiles * BLOCK


@triton.jit
def hermitian_part(
    matrices: tl.tensor,
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    i, j = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    if COMPLEX:
        a, b = load_complex(matrices, matrix * dim + i, i < dim, left, dim, BLOCK)
        c, d = load_complex(matrices, matrix * dim + j, j < dim, top, dim, BLOCK)
    else:
        a = load(matrices, matrix * dim + i, i < dim, left, dim, BLOCK)
        c = load(matrices, matrix * dim + j, j < dim, top, dim, BLOCK)
        b, d = a, c
    return 0.5 * a + tl.trans(0.5 * c), 0.5 * b - tl.trans(0.5 * d)


@kernel
def convert_hermitian_fwd_kernel(
    matrices: tl.tensor,
    out: tl.tensor,
    tiles: tl.int64,
    dim: tl.tensor,
    FROM_COMPLEX: tl.constexpr,
    TO_COMPLEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    matrix, top, left = own_tile(tiles, BLOCK)
    real, imaginary = hermitian_part(matrices, matrix, top, left, dim, FROM_COMPLEX, BLOCK)
    i = top + tl.arange(0, BLOCK)
    if TO_COMPLEX:
        store_complex(out, matrix * dim + i, i < dim, left, dim, real, imaginary)
    else:
        store(out, matrix * dim + i, i < dim, left, dim, real + imaginary if FROM_COMPLEX else real)


@kernel
def pack_hermitian_kernel(
    matrices: tl.tensor,
    peaks: tl.tensor,
    planes: tl.tensor,
    tiles: tl.int64,
    dim: tl.tensor,
    pitch: tl.tensor,
    COMPLEX: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    matrix, top, left = own_tile(tiles, BLOCK)
    i = top + tl.arange(0, BLOCK)
    scale, _ = scale_and_inverse(tl.load(peaks + matrix))
    if COMPLEX:
        real, imaginary = hermitian_part(matrices, matrix, top, left, dim, True, BLOCK)
        tile = real + imaginary
    else:
        tile = load(matrices, matrix * dim + i, i < dim, left, dim, BLOCK)
    # S can be twice the peak, which must not round up to float16's infinity.
    store_halves(planes, matrix * dim + i, i < dim, left, pitch, tile * (0.5 * scale), SPLIT)


def convert(matrices: Tensor, out: Tensor, batch: int, dim: int) -> None:
    """Fill `out` with the Hermitian part of the matrices. If just one of the two is real, it is packed."""
    block = fitted(dim, 32)
    sizes = cdiv(dim, block), dim, matrices.is_complex(), out.is_complex(), block
    launch(convert_hermitian_fwd_kernel, batch * sizes[0] ** 2, Options(), matrices, out, *sizes)


def pack_hermitian(matrices: Tensor, batch: int, dim: int, split: bool) -> tuple[Tensor, Tensor]:
    """Return the planes of S / 2, for matrices that are complex or already packed, and the peaks that scale them."""
    peaks = row_peaks(matrices, batch, dim * dim * (2 if matrices.is_complex() else 1))
    planes = empty_planes(matrices, batch * dim, dim, split, multiple=16)
    block = fitted(dim, 32)
    sizes = cdiv(dim, block), dim, planes.shape[2], matrices.is_complex(), split, block
    launch(pack_hermitian_kernel, batch * cdiv(dim, block) ** 2, Options(), matrices, peaks, planes, *sizes)
    return planes, peaks
