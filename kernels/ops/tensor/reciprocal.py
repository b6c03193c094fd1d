"""1 / x, and a given value where x vanishes."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.tiles import program

_BLOCK = tl.constexpr(512)
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@kernel
def reciprocal_fwd_kernel(
    values: tl.tensor, floors: tl.tensor, out: tl.tensor, remaining: tl.tensor, count: tl.int64, at_zero: tl.tensor
) -> None:
    index = program() * _BLOCK + tl.arange(0, _BLOCK)
    value = tl.load(values + index, index < count, 1.0)
    vanishes = tl.abs(value) < _SMALLEST_NORMAL
    if floors is not None:
        vanishes = vanishes | (tl.abs(value) <= tl.load(floors + index, index < count, 0.0))
    tl.store(
        out + index, tl.where(vanishes, at_zero, tl.div_rn(tl.full((_BLOCK,), 1, tl.float32), value)), index < count
    )
    tl.store(remaining + index, tl.where(vanishes, 0.0, value), index < count)


def forward(call: Call) -> None:
    arguments = call.values, call.floors, call.result, call.remaining, call.entries, float(call.at_zero)
    launch(reciprocal_fwd_kernel, cdiv(call.entries, _BLOCK.value), Options(), *arguments)
