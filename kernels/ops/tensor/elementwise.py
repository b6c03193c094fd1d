"""The logarithm or the square root of each entry."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.tiles import program

_BLOCK = tl.constexpr(512)


@kernel
def elementwise_fwd_kernel(values: tl.tensor, out: tl.tensor, count: tl.int64, FUNCTION: tl.constexpr) -> None:
    index = program() * _BLOCK + tl.arange(0, _BLOCK)
    value = tl.load(values + index, index < count, 1.0)
    tl.store(out + index, tl.log(value) if FUNCTION == "log" else tl.sqrt_rn(value), index < count)


def forward(call: Call) -> None:
    programs = cdiv(call.entries, _BLOCK.value)
    launch(elementwise_fwd_kernel, programs, Options(), call.values, call.result, call.entries, call.function)
