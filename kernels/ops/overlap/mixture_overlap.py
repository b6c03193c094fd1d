"""tr(ρσ) from the inner products of two mixtures' kets."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import kernel, launch
from qlayers.kernels.common.tiles import program
from qlayers.kernels.overlap.inner_products import OPTIONS, TILE, inner_products, pull_back_both, store_inner_products


@kernel
def mixture_overlap_fwd_kernel(
    first: tl.tensor,
    second: tl.tensor,
    norms: tl.tensor,
    other_norms: tl.tensor,
    products: tl.tensor,
    shares: tl.tensor,
    other_shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    positions: tl.int64,
    each: tl.int64,
    takes_products: tl.int64,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
) -> None:
    """A program sums one overlap. It also computes its products if they fit one tile, which saves a launch."""
    state, others = program() // positions, positions * each
    if takes_products != 0:
        local, begin = tl.arange(0, TILE).to(tl.int64), program() % positions * each
        store_inner_products(
            first,
            second,
            norms,
            other_norms,
            None,
            products,
            state,
            local,
            begin + local,
            begin + each,
            tokens,
            others,
            dim,
            COMPLEX,
        )
    tl.debug_barrier()
    total = tl.full((TILE, TILE), 0, tl.float32)
    for top in range(0, tokens, TILE):
        r = top + tl.arange(0, TILE)
        ours = tl.load(shares + state * tokens + r, r < tokens, 0.0)[:, None]
        rows = products + ((2 * state * tokens + r) * others + program() % positions * each)[:, None]
        for left in range(0, each, TILE):
            s = left + tl.arange(0, TILE)
            inside = (r < tokens)[:, None] & (s < each)[None, :]
            re = tl.load(rows + s[None, :], inside, 0.0)
            squares = re * re
            if COMPLEX:
                im = tl.load(rows + tokens * others + s[None, :], inside, 0.0)
                squares += im * im
            total += squares * ours * tl.load(other_shares + program() * each + s, s < each, 0.0)[None, :]
    tl.store(out + program(), tl.sum(total))


def forward(call: Call) -> None:
    one_tile = max(call.tokens, call.other_tokens) <= TILE.value
    inner_products(call, call.positions, not one_tile)
    tensors = (
        call.first,
        call.second,
        call.norms,
        call.other_norms,
        call.products,
        call.shares,
        call.other_shares,
        call.result,
    )
    sizes = call.tokens, call.positions, call.other_tokens, int(one_tile), call.dim, call.first.is_complex()
    launch(mixture_overlap_fwd_kernel, call.batch * call.positions, OPTIONS, *tensors, *sizes)


def backward(call: Call) -> None:
    pull_back_both(call, call.positions, False)
