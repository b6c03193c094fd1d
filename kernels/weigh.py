"""The gradient of the Born rule's amplitudes, as an operand of `matmul`.

A scale must be constant along the contracted axis, and the two backward products contract different axes. So each gets
its own planes, and a batch row or an operator whose gradient is tiny beside the others' keeps its precision.
"""

import triton.language as tl
from torch import Tensor

from qlayers.kernels.launch import Options, cdiv, kernel, launch
from qlayers.kernels.numerics import scale_and_inverse
from qlayers.kernels.pack import empty_planes
from qlayers.kernels.tiles import alternate_columns, load, program, store_halves


@kernel
def weigh_kernel(
    amplitudes: tl.tensor,
    upstream: tl.tensor,
    coefficients: tl.tensor,
    peaks: tl.tensor,
    planes: tl.tensor,
    rows: tl.int64,
    tokens: tl.int64,
    width: tl.tensor,
    pitch: tl.tensor,
    BY_OPERATOR: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    operators = width // 2
    blocks = tl.cdiv(operators, BLOCK)
    row = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    live, owner = row < rows, row // tokens
    factor = load(upstream, owner, live, start, operators, BLOCK)
    if BY_OPERATOR:
        if coefficients is not None:
            factor *= tl.load(coefficients + row, live, 0.0)[:, None]
        column = start + tl.arange(0, BLOCK)
        factor *= scale_and_inverse(tl.load(peaks + column, column < operators, 0.0))[0][None, :]
    else:
        factor *= scale_and_inverse(tl.load(peaks + owner, live, 0.0))[0][:, None]
    tile = load(amplitudes, row, live, 2 * start, width, 2 * BLOCK) * alternate_columns(factor, factor)
    store_halves(planes, row, live, 2 * start, pitch, tile, SPLIT)


def weigh(
    amplitudes: Tensor,
    upstream: Tensor,
    coefficients: Tensor | None,
    peaks: Tensor,
    rows: int,
    tokens: int,
    operators: int,
    by_operator: bool,
    split: bool,
) -> Tensor:
    """Return the planes of upstream · amplitude scaled by batch row, or of c times that scaled by operator."""
    planes = empty_planes(upstream, rows, 2 * operators, split)
    sizes = rows, tokens, 2 * operators, planes.shape[2], by_operator, split, 8, 128
    programs = cdiv(rows, 8) * cdiv(operators, 128)
    launch(weigh_kernel, programs, Options(), amplitudes, upstream, coefficients, peaks, planes, *sizes)
    return planes
