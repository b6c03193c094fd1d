"""Σ_r w_r X_r X_r† for small matrices X_r, in plain float32."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.numerics import add_product
from qlayers.kernels.common.tiles import load_complex, program, store_complex
from qlayers.kernels.matrix.hermitian import hermitian_part, own_tile

_BLOCK = tl.constexpr(16)
_OPTIONS = Options(num_warps=2, enable_fp_fusion=False, maxnreg=255)


@kernel
def reduced_matrix_fwd_kernel(
    factors: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    tiles: tl.int64,
    terms: tl.int64,
    dim: tl.tensor,
) -> None:
    matrix, top, left = own_tile(tiles, _BLOCK)
    i, j = top + tl.arange(0, _BLOCK), left + tl.arange(0, _BLOCK)
    re, im = tl.full((_BLOCK, _BLOCK), 0, tl.float32), tl.full((_BLOCK, _BLOCK), 0, tl.float32)
    for token in range(matrix * tokens, (matrix + 1) * tokens):
        weight = tl.load(weights + token)
        for start in range(0, terms, _BLOCK):
            x, y = load_complex(factors, token * dim + i, i < dim, start, terms, _BLOCK)
            u, v = load_complex(factors, token * dim + j, j < dim, start, terms, _BLOCK)
            re, im = add_product(re, im, x * weight, y * weight, tl.trans(u), -tl.trans(v))
    store_complex(out, matrix * dim + i, i < dim, left, dim, re, im)


@kernel
def reduced_matrix_bwd_kernel(
    factors: tl.tensor,
    weights: tl.tensor,
    upstream: tl.tensor,
    factors_gradient: tl.tensor,
    weights_gradient: tl.tensor,
    tokens: tl.int64,
    terms: tl.int64,
    dim: tl.tensor,
) -> None:
    """A program takes one token. With H the Hermitian part of the gradient, X gets 2 w H X, and w gets Re⟨X, H X⟩."""
    token, local = program(), tl.arange(0, _BLOCK)
    gain, dots = 2 * tl.load(weights + token), tl.full((_BLOCK, _BLOCK), 0, tl.float32)
    for top in range(0, dim, _BLOCK):
        for start in range(0, terms, _BLOCK):
            re, im = tl.full((_BLOCK, _BLOCK), 0, tl.float32), tl.full((_BLOCK, _BLOCK), 0, tl.float32)
            for left in range(0, dim, _BLOCK):
                a, b = hermitian_part(upstream, token // tokens, top, left, dim, True, _BLOCK)
                u, v = load_complex(factors, token * dim + left + local, left + local < dim, start, terms, _BLOCK)
                re, im = add_product(re, im, a, b, u, v)
            row, live = token * dim + top + local, top + local < dim
            if factors_gradient is not None:
                store_complex(factors_gradient, row, live, start, terms, re * gain, im * gain)
            if weights_gradient is not None:
                x, y = load_complex(factors, row, live, start, terms, _BLOCK)
                dots += x * re + y * im
    if weights_gradient is not None:
        tl.store(weights_gradient + token, tl.sum(dots))


def forward(call: Call) -> None:
    tiles = cdiv(call.dim, _BLOCK.value)
    arguments = call.factors, call.weights, call.result, call.tokens, tiles, call.terms, call.dim
    launch(reduced_matrix_fwd_kernel, call.batch * tiles * tiles, _OPTIONS, *arguments)


def backward(call: Call) -> None:
    tensors = call.factors, call.weights, call.result_gradient, call.factors_gradient, call.weights_gradient
    launch(reduced_matrix_bwd_kernel, call.batch * call.tokens, _OPTIONS, *tensors, call.tokens, call.terms, call.dim)
