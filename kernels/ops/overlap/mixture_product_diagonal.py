"""(ρσ)_dd = Σ_r c_r x_r[d] conj((σ x_r)[d])."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import cdiv, kernel, launch
from qlayers.kernels.common.tiles import program
from qlayers.kernels.overlap.inner_products import (
    BLOCK,
    OPTIONS,
    TILE,
    apply_mixture,
    inner_products,
    pull_back_both,
    unit_tile,
)


@kernel
def mixture_product_diagonal_fwd_kernel(
    products: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    norms: tl.tensor,
    other_norms: tl.tensor,
    shares: tl.tensor,
    other_shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    others: tl.int64,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
) -> None:
    blocks = tl.cdiv(dim, BLOCK)
    state, start = program() // blocks, tl.program_id(0) % blocks * BLOCK
    re, im = tl.full((TILE, BLOCK), 0, tl.float32), tl.full((TILE, BLOCK), 0, tl.float32)
    for top in range(0, tokens, TILE):
        r = top + tl.arange(0, TILE)
        z_re, z_im = apply_mixture(
            products, second, other_norms, other_shares, None, state, r, tokens, others, 1, start, dim, True, COMPLEX
        )
        x_re, x_im = unit_tile(first, norms, state * tokens + r, r < tokens, start, dim, COMPLEX)
        share = tl.load(shares + state * tokens + r, r < tokens, 0.0)[:, None]
        re += share * x_re * z_re
        if COMPLEX:
            re += share * x_im * z_im
            im += share * (x_im * z_re - x_re * z_im)
    column = start + tl.arange(0, BLOCK)
    tl.store(out + 2 * (state * dim + column), tl.sum(re, 0), column < dim)
    tl.store(out + 2 * (state * dim + column) + 1, tl.sum(im, 0), column < dim)


def forward(call: Call) -> None:
    inner_products(call, 1)
    tensors = call.products, call.first, call.second, call.norms, call.other_norms, call.shares, call.other_shares
    sizes = call.tokens, call.other_tokens, call.dim, call.first.is_complex()
    launch(
        mixture_product_diagonal_fwd_kernel,
        call.batch * cdiv(call.dim, BLOCK.value),
        OPTIONS,
        *tensors,
        call.result,
        *sizes,
    )


def backward(call: Call) -> None:
    pull_back_both(call, 1, True)
