"""Hermitian matrices as planes of the one real matrix S = Re ρ + Im ρ, for which tr(ρ A) = ⟨S, S_A⟩."""

import triton.language as tl
from torch import Tensor

from qlayers.kernels.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.numerics import scale_and_inverse
from qlayers.kernels.pack import empty_planes
from qlayers.kernels.peaks import row_peaks
from qlayers.kernels.tiles import load, load_complex, program, store_halves


@kernel
def hermitian_kernel(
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
    tiles = tiles.to(tl.int32)
    matrix = program() // tiles // tiles
    top, left = tl.program_id(0) // tiles % tiles * BLOCK, tl.program_id(0) % tiles * BLOCK
    i, j = top + tl.arange(0, BLOCK), left + tl.arange(0, BLOCK)
    scale, _ = scale_and_inverse(tl.load(peaks + matrix))
    if COMPLEX:  # only the Hermitian part is measured
        a, b = load_complex(matrices, matrix * dim + i, i < dim, left, dim, BLOCK)
        c, d = load_complex(matrices, matrix * dim + j, j < dim, top, dim, BLOCK)
        tile = ((a + b) + tl.trans(c - d)) * 0.5
    else:
        tile = load(matrices, matrix * dim + i, i < dim, left, dim, BLOCK)
    # S can be twice the peak, which must not round up to float16's infinity.
    store_halves(planes, matrix * dim + i, i < dim, left, pitch, tile * (0.5 * scale), SPLIT)


def pack_hermitian(matrices: Tensor, batch: int, dim: int, split: bool) -> tuple[Tensor, Tensor]:
    """Return the planes of S / 2, for matrices that are complex or already packed, and the peaks that scale them."""
    peaks = row_peaks(matrices, batch, dim * dim * (2 if matrices.is_complex() else 1))
    planes = empty_planes(matrices, batch * dim, dim, split, multiple=16)
    block = fitted(dim, 32)
    sizes = cdiv(dim, block), dim, planes.shape[2], matrices.is_complex(), split, block
    launch(hermitian_kernel, batch * cdiv(dim, block) ** 2, Options(), matrices, peaks, planes, *sizes)
    return planes, peaks
