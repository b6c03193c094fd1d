"""One kernel that copies, casts, masks, slices, pads, joins and adds the rows of real or complex matrices."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, kernel, launch, parts_of
from qlayers.kernels.common.tiles import program

_BLOCK = tl.constexpr(512)


class Columns(NamedTuple):
    """The rows of a tensor, which are so wide, and the column of the result at which they start."""

    tensor: Tensor | None = None
    width: int = 0
    start: int = 0


_NO_COLUMNS = Columns()


@triton.jit
def _read(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, live: tl.tensor, width: tl.tensor, FILL: tl.constexpr
) -> tl.tensor:
    return tl.load(matrix + row * width + column, live & (column >= 0) & (column < width), FILL)


@kernel
def join_columns_kernel(
    out: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    mask: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    first_width: tl.int64,
    first_start: tl.int64,
    second_width: tl.int64,
    second_start: tl.int64,
    FILL: tl.constexpr,
) -> None:
    index = program() * _BLOCK + tl.arange(0, _BLOCK)
    row, column, live = index // width, index % width, index < count
    if mask is not None:
        live = live & (tl.load(mask + row, live, 0) != 0)
    value = _read(first, row, column - first_start, live, first_width, FILL)
    if second is not None:
        value += _read(second, row, column - second_start, live, second_width, 0)
    tl.store(out + index, value, index < count)


def join_columns(
    out: Tensor, width: int, first: Columns, second: Columns = _NO_COLUMNS, mask: Tensor | None = None, fill: int = 0
) -> None:
    """Fill rows of this width with the sum of two tensors' rows. Where `first` has none or is masked, it is `fill`."""
    parts = parts_of(out)
    sizes = [parts * size for size in (out.numel(), width, *first[1:], *second[1:])]
    tensors = out, first.tensor, second.tensor, mask
    launch(join_columns_kernel, cdiv(sizes[0], _BLOCK.value), Options(), *tensors, *sizes, fill)
