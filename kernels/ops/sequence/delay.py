"""Sum terms that arrive later, each by its own number of steps."""

import torch
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, floats, kernel, launch
from qlayers.kernels.common.tiles import load, program, store

_ROWS, _BLOCK = tl.constexpr(32), tl.constexpr(32)


@kernel
def delay_fwd_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    steps: tl.int64,
    tokens: tl.int64,
    terms: tl.int64,
    width: tl.tensor,
) -> None:
    across = tl.cdiv(width, _BLOCK)
    token, left = program() // across * _ROWS + tl.arange(0, _ROWS), tl.program_id(0) % across * _BLOCK
    time, column = token % tokens, left + tl.arange(0, _BLOCK)
    total = tl.full((_ROWS, _BLOCK), 0, tl.float32)
    for n in range(0, terms):
        found = load(values, (token - n) * terms + n, (token < steps) & (time >= n), left, width, _BLOCK)
        total += tl.where(time[:, None] >= n, found * tl.load(scales + n * width + column, column < width, 0.0), 0.0)
    store(out, token, token < steps, left, width, total)


@kernel
def delay_bwd_kernel(
    upstream: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    values_gradient: tl.tensor,
    sums: tl.tensor,
    steps: tl.int64,
    tokens: tl.int64,
    terms: tl.int64,
    width: tl.tensor,
) -> None:
    """The adjoint. Each band of steps sums the scales' gradient by itself."""
    across = tl.cdiv(width, _BLOCK)
    band, left = program() // across, tl.program_id(0) % across * _BLOCK
    token, column = band * _ROWS + tl.arange(0, _ROWS), left + tl.arange(0, _BLOCK)
    remaining = tl.where(token < steps, tokens - token % tokens, 0)
    for n in range(0, terms):
        pull = load(upstream, token + n, n < remaining, left, width, _BLOCK)
        if values_gradient is not None:
            scale = tl.load(scales + n * width + column, column < width, 0.0)
            store(values_gradient, token * terms + n, token < steps, left, width, pull * scale)
        if sums is not None:
            found = load(values, token * terms + n, n < remaining, left, width, _BLOCK)
            tl.store(sums + (band * terms + n) * width + column, tl.sum(pull * found, 0), column < width)


def _layout(call: Call) -> tuple[int, int, tuple[int, ...]]:
    steps = call.batch * call.tokens
    bands = cdiv(steps, _ROWS.value)
    return bands, bands * cdiv(call.operators, _BLOCK.value), (steps, call.tokens, call.terms, call.operators)


def forward(call: Call) -> None:
    _, programs, sizes = _layout(call)
    launch(delay_fwd_kernel, programs, Options(), call.values, call.scales, call.result, *sizes)


def backward(call: Call) -> None:
    bands, programs, sizes = _layout(call)
    sums = None if call.scales_gradient is None else floats(call.values, bands, call.terms, call.operators)
    tensors = call.result_gradient, call.values, call.scales, call.values_gradient, sums
    launch(delay_bwd_kernel, programs, Options(), *tensors, *sizes)
    if sums is not None:
        torch.sum(sums, 0, out=call.scales_gradient)
