"""Kets at length one, and their norms."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import cdiv, kernel, launch, parts_of, row_tile
from qlayers.kernels.common.numerics import add_squares, no_squares, reciprocal, root
from qlayers.kernels.common.tiles import load, locate, program, store, there_and_back
from qlayers.kernels.kets.normalize_bwd import normalize_backward


@kernel
def normalize_fwd_kernel(
    kets: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    rows: tl.int64,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program() * ROWS + tl.arange(0, ROWS)
    live, blocks = locate(None, mask, row, row < rows, 0)[1], tl.cdiv(width, BLOCK)
    exponent, squares = no_squares(ROWS)
    for step in range(2 * blocks - 1):
        start = there_and_back(step, blocks, BLOCK)
        tile = load(kets, row, live, start, width, BLOCK)
        if step < blocks:
            exponent, squares = add_squares(exponent, squares, tile)
        if step >= blocks - 1:
            store(out, row, row < rows, start, width, tile * reciprocal(root(exponent, squares))[:, None])
    tl.store(norms + row, root(exponent, squares), row < rows)


def forward(call: Call) -> None:
    width = call.dim * parts_of(call.kets)
    rows, block, options = row_tile(width)
    tensors = call.kets, call.mask, call.result, call.norms
    launch(normalize_fwd_kernel, cdiv(call.batch, rows), options, *tensors, call.batch, width, rows, block)


def backward(call: Call) -> None:
    source = call.kets, call.norms, call.result_gradient, call.batch, call.dim
    real = not call.kets.is_complex()
    normalize_backward(*source, call.kets_gradient, mask=call.mask, radial=call.norms_gradient, real=real)
