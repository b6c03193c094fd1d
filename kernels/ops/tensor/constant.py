"""A matrix that follows from its sizes alone."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch, parts_of
from qlayers.kernels.common.tiles import program

_BLOCK = tl.constexpr(256)


@kernel
def constant_fwd_kernel(
    out: tl.tensor, height: tl.int64, width: tl.int64, PATTERN: tl.constexpr, PARTS: tl.constexpr
) -> None:
    place = program() * _BLOCK + tl.arange(0, _BLOCK)
    row, column = place // PARTS // width, place // PARTS % width
    if PATTERN == "zeros":
        value = tl.full((_BLOCK,), 0, tl.float32)
    elif PATTERN == "range":
        value = place // PARTS
    elif PATTERN == "upper":
        value = tl.where(column > row, 2.0, tl.where(column == row, 1.0, 0.0))
    else:
        ones = tl.maximum(tl.cdiv(height - column, width), 1).to(tl.float64)  # in this column
        value = tl.where(row % width == column, 1.0 / tl.sqrt(ones), 0.0)
    tl.store(out + place, tl.where(place % PARTS == 0, value, 0), row < height)


def forward(call: Call) -> None:
    parts = parts_of(call.result)
    programs = cdiv(parts * call.height * call.width, _BLOCK.value)
    launch(constant_fwd_kernel, programs, Options(), call.result, call.height, call.width, call.pattern, parts)
