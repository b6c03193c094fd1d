"""(AB)_ii = Σ_j A_ij conj(B_ij), for the Hermitian parts A and B of two matrices."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.numerics import multiply
from qlayers.kernels.common.tiles import gather_numbers, program, scatter_numbers, store_complex
from qlayers.kernels.matrix.hermitian import hermitian_part, own_tile

_BLOCK = tl.constexpr(16)
_OPTIONS = Options(num_warps=2, enable_fp_fusion=False)


@kernel
def matrix_product_diagonal_fwd_kernel(
    first: tl.tensor, second: tl.tensor, out: tl.tensor, tiles: tl.int64, dim: tl.tensor
) -> None:
    matrix, top = program() // tiles, (program() % tiles).to(tl.int32) * _BLOCK
    re, im = tl.full((_BLOCK, _BLOCK), 0, tl.float32), tl.full((_BLOCK, _BLOCK), 0, tl.float32)
    for left in range(0, dim, _BLOCK):
        x, y = hermitian_part(first, matrix, top, left, dim, True, _BLOCK)
        u, v = hermitian_part(second, matrix, top, left, dim, True, _BLOCK)
        x, y = multiply(x, y, u, -v)
        re, im = re + x, im + y
    i = (top + tl.arange(0, _BLOCK))[:, None]
    scatter_numbers(out, matrix * dim + i, i < dim, tl.sum(re, 1, keep_dims=True), tl.sum(im, 1, keep_dims=True))


@kernel
def matrix_product_diagonal_bwd_kernel(
    first: tl.tensor,
    second: tl.tensor,
    upstream: tl.tensor,
    first_gradient: tl.tensor,
    second_gradient: tl.tensor,
    tiles: tl.int64,
    dim: tl.tensor,
) -> None:
    """With h_ij = (g_i + conj(g_j)) / 2, A gets h ⊙ B and B gets conj(h) ⊙ A."""
    matrix, top, left = own_tile(tiles, _BLOCK)
    i, j = top + tl.arange(0, _BLOCK), left + tl.arange(0, _BLOCK)
    a, b = gather_numbers(upstream, (matrix * dim + i)[:, None], (i < dim)[:, None])
    c, d = gather_numbers(upstream, (matrix * dim + j)[None, :], (j < dim)[None, :])
    re, im = 0.5 * a + 0.5 * c, 0.5 * b - 0.5 * d
    if first_gradient is not None:
        x, y = hermitian_part(second, matrix, top, left, dim, True, _BLOCK)
        x, y = multiply(re, im, x, y)
        store_complex(first_gradient, matrix * dim + i, i < dim, left, dim, x, y)
    if second_gradient is not None:
        x, y = hermitian_part(first, matrix, top, left, dim, True, _BLOCK)
        x, y = multiply(re, -im, x, y)
        store_complex(second_gradient, matrix * dim + i, i < dim, left, dim, x, y)


def forward(call: Call) -> None:
    tiles = cdiv(call.dim, _BLOCK.value)
    tensors = call.first, call.second, call.result
    launch(matrix_product_diagonal_fwd_kernel, call.batch * tiles, _OPTIONS, *tensors, tiles, call.dim)


def backward(call: Call) -> None:
    tiles = cdiv(call.dim, _BLOCK.value)
    tensors = call.first, call.second, call.result_gradient, call.first_gradient, call.second_gradient
    launch(matrix_product_diagonal_bwd_kernel, call.batch * tiles * tiles, _OPTIONS, *tensors, tiles, call.dim)
