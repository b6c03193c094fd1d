"""Move what rounding has left just outside [0, 1] onto that range, for states of any trace."""

import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch
from qlayers.kernels.common.numerics import clamped
from qlayers.kernels.common.tiles import load, program, store


@kernel
def confine_kernel(
    values: tl.tensor,
    diagonals: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    pitch: tl.int64,
    terms: tl.int64,
    step: tl.int64,
    width: tl.tensor,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    p = load(values, row, row < rows, start, width, BLOCK)
    inside = clamped(p)
    if diagonals is not None:
        sums = tl.full((ROWS, BLOCK), 0, tl.float32)
        for first in range(0, tl.where(tl.min(p) >= 0, 0, terms), BLOCK):  # only a negative value needs the trace
            term = (first + tl.arange(0, BLOCK))[None, :]
            sums += tl.load(diagonals + row[:, None] * pitch + term * step, (row < rows)[:, None] & (term < terms), 0.0)
        floor = -ROUNDING * tl.maximum(tl.sum(sums, 1), 0.0)[:, None]
        inside = tl.where((p >= floor) & (p <= 1 + 4 * ROUNDING), inside, p)
    tl.debug_barrier()  # `out` may be `values`
    store(out, row, row < rows, start, width, inside)


def confine(
    call: Call, values: Tensor, diagonals: Tensor | None, pitch: int = 1, terms: int = 1, step: int = 1
) -> None:
    """Fill the result. State b has the trace Σ_i diagonals[b · pitch + i · step], or with none is a true state."""
    block = fitted(call.operators, 256)
    programs = cdiv(call.batch, 1024 // block) * cdiv(call.operators, block)
    sizes = call.batch, pitch, terms, step, call.operators, call.rounding, 1024 // block, block
    launch(confine_kernel, programs, Options(), values, diagonals, call.result, *sizes)


def confine_for_matrices(call: Call) -> None:
    confine(call, call.result, call.matrices, 2 * call.dim * call.dim, call.dim, 2 * call.dim + 2)


def sums_to_one(call: Call) -> bool:
    return call.weighting in ("trace", "norm")


def confine_for_mixture(call: Call, coefficients: Tensor) -> None:
    """The products have already clamped the values of a mixture whose trace is one."""
    if not sums_to_one(call):
        confine(call, call.result, coefficients, call.tokens, call.tokens)
