"""The length of each ket."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import cdiv, kernel, launch, row_tile
from qlayers.kernels.common.numerics import reciprocal
from qlayers.kernels.common.tiles import load, program, store
from qlayers.kernels.kets.normalize_fwd import measure_norms


@kernel
def norms_bwd_kernel(
    kets: tl.tensor,
    norms: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program() * ROWS + tl.arange(0, ROWS)
    norm = tl.load(norms + row, row < rows, 0.0)
    pull = tl.load(upstream + row, norm != 0, 0.0)[:, None]
    for start in range(0, width, BLOCK):
        unit = load(kets, row, norm != 0, start, width, BLOCK) * reciprocal(norm)[:, None]
        store(out, row, row < rows, start, width, unit * pull)


def forward(call: Call) -> None:
    measure_norms(call.kets, None, call.mask, call.result, call.batch, 0, call.dim)


def backward(call: Call) -> None:
    width = call.dim * (2 if call.kets.is_complex() else 1)
    rows, block, options = row_tile(width)
    tensors = call.kets, call.result, call.result_gradient, call.kets_gradient
    launch(norms_bwd_kernel, cdiv(call.batch, rows), options, *tensors, call.batch, width, rows, block)
