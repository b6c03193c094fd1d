"""The largest magnitude in each row of a matrix, from which the float16 scales come."""

import torch
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.common.tiles import load, program


@kernel
def row_absmax_kernel(
    matrix: tl.tensor,
    row_peaks: tl.tensor,
    rows: tl.int64,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Magnitudes are ordered as their bits are, and a maximum of integers is the same in any order."""
    blocks = tl.cdiv(width, BLOCK)
    row = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = program() % blocks * BLOCK
    tile = tl.abs(load(matrix, row, row < rows, start, width, BLOCK))
    bits = tl.max(tile.to(tl.int32, bitcast=True), 1)
    tl.atomic_max(row_peaks.to(tl.pointer_type(tl.int32)) + row, bits, row < rows, sem="relaxed")


def row_peaks(matrix: Tensor, rows: int, width: int, widest_block: int = 4096) -> Tensor:
    peaks = torch.zeros(rows, dtype=torch.float32, device=matrix.device)
    block = fitted(width, widest_block)
    programs = cdiv(rows, 4096 // block) * cdiv(width, block)
    launch(row_absmax_kernel, programs, Options(), matrix, peaks, rows, width, 4096 // block, block)
    return peaks
