"""The inner products ⟨x_r|y_s⟩ of the unit kets of two mixtures, kept as a real and an imaginary plane for each state.

The tiles are small and the launches few, so the products are taken in plain float32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.numerics import add_product, reciprocal
from qlayers.kernels.common.tiles import load, load_complex, program, store, store_complex
from qlayers.kernels.matrix.mixture_matrix import room_for_images, wants_gradients
from qlayers.kernels.measure.kets_bwd_epilogue import pull_back
from qlayers.kernels.measure.kets_fwd_prologue import prepare

TILE, BLOCK = tl.constexpr(16), tl.constexpr(32)
OPTIONS = Options(maxnreg=255)


@triton.jit
def unit_tile(
    kets: tl.tensor,
    norms: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
) -> Any:
    norm = tl.load(norms + row, live, 0.0)
    if COMPLEX:
        re, im = load_complex(kets, row, norm != 0, start, dim, BLOCK)
    else:
        re = load(kets, row, norm != 0, start, dim, BLOCK)
        im = re
    inverse = reciprocal(norm)[:, None]
    return re * inverse, im * inverse


@triton.jit
def _times_diagonal(
    re: tl.tensor,
    im: tl.tensor,
    gamma: tl.tensor,
    state: tl.tensor,
    start: tl.tensor,
    dim: tl.tensor,
    SIGN: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> Any:
    """Multiply rows entrywise by a state's `gamma`, conjugated if the sign is negative. Real rows use its real part."""
    column = start + tl.arange(0, BLOCK)
    x = tl.load(gamma + 2 * (state * dim + column), column < dim, 0.0)[None, :]
    if COMPLEX:
        y = SIGN * tl.load(gamma + 2 * (state * dim + column) + 1, column < dim, 0.0)[None, :]
        re, im = re * x - im * y, re * y + im * x
    else:
        re = re * x
    return re, im


@triton.jit
def store_inner_products(
    first: tl.tensor,
    second: tl.tensor,
    norms: tl.tensor,
    other_norms: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    r: tl.tensor,
    s: tl.tensor,
    end: tl.tensor,
    tokens: tl.tensor,
    others: tl.tensor,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
) -> None:
    """One tile of ⟨x_r|y_s⟩, or with `gamma` of ⟨x_r|Γ|y_s⟩, for s below `end`."""
    re, im = tl.full((TILE, TILE), 0, tl.float32), tl.full((TILE, TILE), 0, tl.float32)
    for start in range(0, dim, BLOCK):
        x_re, x_im = unit_tile(first, norms, state * tokens + r, r < tokens, start, dim, COMPLEX)
        y_re, y_im = unit_tile(second, other_norms, state * others + s, s < end, start, dim, COMPLEX)
        if gamma is not None:
            y_re, y_im = _times_diagonal(y_re, y_im, gamma, state, start, dim, 1.0, COMPLEX)
        re, im = add_product(re, im, x_re, -x_im, tl.trans(y_re), tl.trans(y_im), 1 + COMPLEX, 1 + COMPLEX)
    places = out + ((2 * state * tokens + r) * others)[:, None] + s[None, :]
    inside = (r < tokens)[:, None] & (s < end)[None, :]
    tl.store(places, re, inside)
    if COMPLEX:
        tl.store(places + tokens * others, im, inside)


@kernel
def inner_products_kernel(
    first: tl.tensor,
    second: tl.tensor,
    norms: tl.tensor,
    other_norms: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    others: tl.int64,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
) -> None:
    down, across = tl.cdiv(tokens, TILE), tl.cdiv(others, TILE)
    state = program() // across // down
    r, s = program() // across % down * TILE + tl.arange(0, TILE), program() % across * TILE + tl.arange(0, TILE)
    store_inner_products(
        first, second, norms, other_norms, gamma, out, state, r, s, others, tokens, others, dim, COMPLEX
    )


@triton.jit
def apply_mixture(
    products: tl.tensor,
    kets: tl.tensor,
    norms: tl.tensor,
    shares: tl.tensor,
    pulls: tl.tensor,
    state: tl.tensor,
    own: tl.tensor,
    count: tl.tensor,
    terms: tl.tensor,
    each: tl.tensor,
    start: tl.tensor,
    dim: tl.tensor,
    FIRST: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> Any:
    """Apply a mixture of `terms` kets to a tile of the other mixture's `count` kets. `FIRST` says whose those are.

    With `pulls`, each run of `each` kets of the applied mixture is scaled by one entry of `pulls`.
    """
    re, im = tl.full((TILE, BLOCK), 0, tl.float32), tl.full((TILE, BLOCK), 0, tl.float32)
    for top in range(0, terms, TILE):
        term = top + tl.arange(0, TILE)
        row = state * terms + term
        share = tl.load(shares + row, term < terms, 0.0)
        if pulls is not None:
            share *= tl.load(pulls + row // each, share != 0, 0.0)
        within = own[:, None] * terms + term[None, :] if FIRST else term[None, :] * count + own[:, None]
        places = products + 2 * state * count * terms + within
        inside = (own < count)[:, None] & (term < terms)[None, :]
        a_re = tl.load(places, inside, 0.0) * share[None, :]
        a_im = a_re
        if COMPLEX:
            a_im = tl.load(places + count * terms, inside, 0.0) * (-share if FIRST else share)[None, :]
        b_re, b_im = unit_tile(kets, norms, row, term < terms, start, dim, COMPLEX)
        re, im = add_product(re, im, a_re, a_im, b_re, b_im, 1 + COMPLEX, 1 + COMPLEX)
    return re, im


@kernel
def overlap_bwd_kernel(
    products: tl.tensor,
    turned_products: tl.tensor,
    kets: tl.tensor,
    norms: tl.tensor,
    shares: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    terms: tl.int64,
    each: tl.int64,
    dim: tl.tensor,
    FIRST: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    """H ψ for each ket ψ of one mixture, where H is the gradient of that mixture's matrix.

    For an overlap, H is a weighted sum of the other states. For a diagonal with the gradient Γ, the first mixture has
    H = (Γσ + σΓ†) / 2, and the second has (Γ†ρ + ρΓ) / 2.
    """
    down, blocks = tl.cdiv(count, TILE), tl.cdiv(dim, BLOCK)
    state, start = program() // blocks // down, tl.program_id(0) % blocks * BLOCK
    own = program() // blocks % down * TILE + tl.arange(0, TILE)
    row = state * count + own
    pulls = upstream if FIRST and turned_products is None else None
    re, im = apply_mixture(
        products, kets, norms, shares, pulls, state, own, count, terms, each, start, dim, FIRST, COMPLEX
    )
    if turned_products is not None:
        re, im = _times_diagonal(re, im, upstream, state, start, dim, 1.0 if FIRST else -1.0, COMPLEX)
        more_re, more_im = apply_mixture(
            turned_products, kets, norms, shares, None, state, own, count, terms, each, start, dim, FIRST, COMPLEX
        )
        re, im = (re + more_re) * 0.5, (im + more_im) * 0.5
    elif not FIRST:
        pull = tl.load(upstream + row // each, own < count, 0.0)[:, None]
        re, im = re * pull, im * pull
    if COMPLEX:
        store_complex(out, row, own < count, start, dim, re, im)
    else:
        store(out, row, own < count, start, dim, re)


def _sides(call: Call, positions: int) -> tuple[Call, Call]:
    """Each mixture as the call of an operation that has only that one."""
    values = vars(call)

    def side(kets: str, prefix: str, batch: int) -> Call:
        names = "tokens", "weights", "mask", "norms", "shares", "weights_gradient"
        own = {name: values.get(prefix + name) for name in names}
        own |= {"kets": values[kets], "kets_gradient": values.get(kets + "_gradient"), "batch": batch}
        return Call(dim=call.dim, weighting=call.weighting, precision=call.precision, **own)

    return side("first", "", call.batch), side("second", "other_", call.batch * positions)


def _inner(call: Call, positions: int, gamma: Tensor | None, out: Tensor, runs: bool = True) -> Tensor:
    others = positions * call.other_tokens
    programs = call.batch * cdiv(call.tokens, TILE.value) * cdiv(others, TILE.value)
    tensors = call.first, call.second, call.norms, call.other_norms, gamma, out
    launch(
        inner_products_kernel,
        programs * runs,
        OPTIONS,
        *tensors,
        call.tokens,
        others,
        call.dim,
        call.first.is_complex(),
    )
    return out


def inner_products(call: Call, positions: int, with_products: bool = True) -> None:
    """Fill the norms and shares of both mixtures, and their products, whose kernel otherwise only compiles."""
    for side in _sides(call, positions):
        prepare(side, side.shares, None, None)
    _inner(call, positions, None, call.products, with_products)


def pull_back_both(call: Call, positions: int, diagonal: bool) -> None:
    (first, second), upstream = _sides(call, positions), call.result_gradient
    turned = _inner(call, positions, upstream, torch.empty_like(call.products)) if diagonal else None
    counts = call.tokens, positions * call.other_tokens
    for side, other, (count, terms) in ((first, second, counts), (second, first, counts[::-1])):
        if not wants_gradients(side):
            continue
        images = room_for_images(side)
        programs = call.batch * cdiv(count, TILE.value) * cdiv(call.dim, BLOCK.value)
        tensors = call.products, turned, other.kets, other.norms, other.shares, upstream, images
        sizes = count, terms, call.other_tokens, call.dim, side is first, images.is_complex()
        launch(overlap_bwd_kernel, programs, OPTIONS, *tensors, *sizes)
        pull_back(side, side.shares, images)
