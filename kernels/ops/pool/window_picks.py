"""The picks of sliding windows."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.tiles import program

_BLOCK = tl.constexpr(256)


@kernel
def window_picks_fwd_kernel(
    picks: tl.tensor, out: tl.tensor, count: tl.int64, tokens: tl.int64, longest: tl.int64, LENGTHS: tl.constexpr
) -> None:
    index = program() * _BLOCK + tl.arange(0, _BLOCK)
    step, window, token = index % longest, index // longest % len(LENGTHS), index // longest // len(LENGTHS)
    length = tl.full((_BLOCK,), 0, tl.int64)
    for each in tl.static_range(len(LENGTHS)):
        length = tl.where(window == each, LENGTHS[each], length)
    inside = (index < count) & (step < length) & (token % tokens + step < tokens)
    tl.store(out + index, tl.load(picks + token + step, inside, -1), index < count)


def forward(call: Call) -> None:
    count = call.result.numel()
    sizes = count, call.tokens, call.longest, tuple(call.lengths)
    launch(window_picks_fwd_kernel, cdiv(count, _BLOCK.value), Options(), call.picks, call.result, *sizes)
