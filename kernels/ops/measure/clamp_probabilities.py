"""Move what rounding has left just outside [0, 1] onto that range, then scale."""

import triton
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.numerics import clamped
from qlayers.kernels.common.tiles import program

_BLOCK, _SIDE = tl.constexpr(512), tl.constexpr(16)


@triton.jit
def _diagonals(
    matrices: tl.tensor, matrix: tl.tensor, count: tl.tensor, i: tl.tensor, dim: tl.tensor, width: tl.tensor
) -> tl.tensor:
    if matrices is None:
        found = tl.where((matrix < count) & (i < dim), 1.0, 0.0)
    else:
        found = tl.load(matrices + matrix * dim * width + i * (width + width // dim), (matrix < count) & (i < dim), 0.0)
    return found


@kernel
def clamp_probabilities_fwd_kernel(
    values: tl.tensor,
    states: tl.tensor,
    observables: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    operators: tl.int64,
    dim: tl.int64,
    state_width: tl.int64,
    observable_width: tl.int64,
    rounding: tl.tensor,
    scale: tl.tensor,
    BOUNDS: tl.constexpr,
    ROUNDED: tl.constexpr,
) -> None:
    """The size of a value's own terms, Σ_i ρ_ii A_ii, is summed only in tiles that hold a negative value."""
    if states is None:
        places = program() * _BLOCK + tl.arange(0, _BLOCK)
        inside = places < batch * operators
    else:
        across = tl.cdiv(operators, _SIDE)
        state = (program() // across * _SIDE + tl.arange(0, _SIDE))[:, None]
        operator = (program() % across * _SIDE + tl.arange(0, _SIDE))[None, :]
        places, inside = state * operators + operator, (state < batch) & (operator < operators)
    value = tl.load(values + places, inside, 0.0)
    excess, terms = clamped(value) - value, tl.full(value.shape, 0, tl.float32)
    if states is not None:
        traces, observable_traces = tl.full((_SIDE, 1), 0, tl.float32), tl.full((1, _SIDE), 0, tl.float32)
        for start in range(0, tl.where(tl.max((value < 0).to(tl.int32)) != 0, dim, 0), _SIDE):
            i = start + tl.arange(0, _SIDE).to(tl.int64)
            left = _diagonals(states, state, batch, i[None, :], dim, state_width)
            right = _diagonals(observables, operator, operators, i[:, None], dim, observable_width)
            terms = tl.dot(left, right, terms, input_precision="ieee")
            traces += tl.sum(left, 1, keep_dims=True)
            observable_traces += tl.sum(right, 0, keep_dims=True)
        terms = tl.where(terms < 0, 0.0, terms)
        if ROUNDED:
            terms += clamped(traces) * clamped(observable_traces)
    if BOUNDS != "true":
        moves = excess >= -4 * rounding
        excess = tl.where(moves & (excess <= rounding * terms) if BOUNDS == "any" else moves, excess, 0.0)
    tl.store(out + places, (value + excess) * scale, inside)


def forward(call: Call) -> None:
    states, batch, operators = call.states if call.bounds == "any" else None, call.batch, call.operators
    observables = None if states is None else call.observables
    programs, dim = cdiv(batch * operators, _BLOCK.value), 0
    if states is not None:
        programs, dim = cdiv(batch, _SIDE.value) * cdiv(operators, _SIDE.value), call.dim
    widths = [0 if matrices is None else matrices.shape[-1] for matrices in (states, observables)]
    sizes = batch, operators, dim, *widths, call.rounding, float(call.scale), call.bounds, call.rounded
    launch(clamp_probabilities_fwd_kernel, programs, Options(), call.values, states, observables, call.result, *sizes)
