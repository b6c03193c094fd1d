"""Check the range of weights or ids in one launch, where torch takes four to seven. It does not wait for the device."""

import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.tiles import locate, program

_OPTIONS = Options(debug=True)  # or Triton would drop the assert


@kernel
def range_check_kernel(
    values: tl.tensor,
    mask: tl.tensor,
    count: tl.int64,
    limit: tl.int64,
    BOUNDED: tl.constexpr,
    MESSAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = program() * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + index, locate(None, mask, index, index < count, 0)[1], 0)
    outside = (value < 0) | (value >= limit) if BOUNDED else value < 0
    tl.device_assert(tl.max(outside.to(tl.int32)) == 0, MESSAGE)


def guard(values: Tensor, mask: Tensor | None, limit: int | None, message: str) -> None:
    """Fail on the device if an entry that the mask lets through is negative, or not below a positive limit."""
    count = values.numel()
    launch(
        range_check_kernel,
        cdiv(count, 1024),
        _OPTIONS,
        values,
        mask,
        count,
        limit or 0,
        limit is not None,
        message,
        1024,
    )
