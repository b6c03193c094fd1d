"""The images H ψ of unit kets under the Hermitian part H of each matrix, which is read as it lies in memory.

The partial sums leave the tensor cores after every tile, so each tile of H can have its own scales, and nothing needs
to read the matrices beforehand.
"""

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch, short_of_registers
from qlayers.kernels.common.numerics import UNIT_INVERSE, UNIT_SCALE, halves, product, reciprocal, scale_and_inverse
from qlayers.kernels.common.tiles import (
    alternate_columns,
    load,
    load_complex,
    program,
    store,
    store_complex,
)

# One compiled kernel holds a tile for a few kets and one for many, so that no length compiles anything.
_FEW = tl.constexpr(16)  # the narrowest product for which Triton uses wgmma
_DEPTH = tl.constexpr(16)


@triton.jit
def _images(
    matrices: tl.tensor,
    kets: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
    FORM: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tiles, groups = tl.cdiv(dim, BLOCK), tl.cdiv(tokens, TOKENS)
    matrix = program() // (tiles * groups)
    token = program() // tiles % groups * TOKENS + tl.arange(0, TOKENS)
    top = tl.program_id(0) % tiles * BLOCK
    i, j = tl.arange(0, BLOCK), tl.arange(0, _DEPTH)
    norm = tl.load(norms + matrix * stride + token, token < tokens, 0.0)
    shrink = reciprocal(norm)[:, None]
    steps = tl.cdiv(dim, _DEPTH)
    real = tl.full((BLOCK, TOKENS), 0, tl.float32)
    imaginary = tl.full((BLOCK, TOKENS), 0, tl.float32)
    conjugate = (1 - 2 * (tl.arange(0, 2 * BLOCK) % 2)).to(tl.float32)[None, :]
    # What the compiler would hoist out of this loop spills under Triton 3.8.
    for step in tl.range(steps * tl.max((norm != 0).to(tl.int32)), num_stages=3, disable_licm=True):
        # In this order the two programs that need a tile read it at about the same time, the second from the cache.
        left = (step + steps - top // _DEPTH) % steps * _DEPTH
        if FORM == "symmetric":
            twice = 2 * load(matrices + (matrix * dim + top) * dim, i, i < dim - top, left, dim, _DEPTH)
        elif FORM == "packed":
            mirrored = load(matrices + (matrix * dim + left) * dim, j, j < dim - left, top, dim, BLOCK)
            direct = load(matrices + (matrix * dim + top) * dim, i, i < dim - top, left, dim, _DEPTH)
            mirrored = tl.trans(tl.sum(mirrored[:, :, None], 2))  # see below for this sum of one term
            twice = alternate_columns(direct + mirrored, direct - mirrored) if COMPLEX else direct + mirrored
        else:
            mirrored = load(matrices + 2 * (matrix * dim + left) * dim, j, j < dim - left, 2 * top, 2 * dim, 2 * BLOCK)
            direct = load(matrices + 2 * (matrix * dim + top) * dim, i, i < dim - top, 2 * left, 2 * dim, 2 * _DEPTH)
            # The sum of one term makes Triton read the tile along its rows and then turn it, with no bank conflicts.
            mirrored = tl.sum(tl.reshape(mirrored * conjugate, (_DEPTH, BLOCK, 2, 1)), 3)
            twice = direct + tl.reshape(tl.permute(mirrored, (1, 0, 2)), direct.shape)
        scale, inverse = scale_and_inverse(tl.max(tl.abs(twice), 1))
        left_high, left_low = halves(twice * scale[:, None])
        if COMPLEX:
            x, y = load_complex(kets, matrix * stride + token, norm != 0, left, dim, _DEPTH)
        else:
            x = load(kets, matrix * stride + token, norm != 0, left, dim, _DEPTH)
            y = tl.full(x.shape, 0, tl.float32)
        x_high, x_low = halves(x * shrink * UNIT_SCALE)
        y_high, y_low = halves(y * shrink * UNIT_SCALE)
        inverse = (inverse * (0.5 * UNIT_INVERSE))[:, None]
        if FORM != "complex" and not COMPLEX:
            high, low = tl.trans(x_high), tl.trans(x_low)
        else:
            high, low = tl.trans(alternate_columns(x_high, -y_high)), tl.trans(alternate_columns(x_low, -y_low))
        real += product(left_high, left_low, high, low, SPLIT) * inverse
        if COMPLEX:
            high, low = tl.trans(alternate_columns(y_high, x_high)), tl.trans(alternate_columns(y_low, x_low))
            imaginary += product(left_high, left_low, high, low, SPLIT) * inverse
    if COMPLEX:
        store_complex(out, matrix * tokens + token, token < tokens, top, dim, tl.trans(real), tl.trans(imaginary))
    else:
        store(out, matrix * tokens + token, token < tokens, top, dim, tl.trans(real))


@kernel
def hermitian_matvec_kernel(
    matrices: tl.tensor,
    kets: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    tokens: tl.int64,
    stride: tl.int64,
    dim: tl.tensor,
    COMPLEX: tl.constexpr,
    FORM: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
    MANY: tl.constexpr,
) -> None:
    if tokens <= _FEW:
        _images(matrices, kets, norms, out, tokens, stride, dim, COMPLEX, FORM, SPLIT, BLOCK, _FEW)
    else:
        _images(matrices, kets, norms, out, tokens, stride, dim, COMPLEX, FORM, SPLIT, BLOCK, MANY)


def images(
    matrices: Tensor,
    kets: Tensor,
    norms: Tensor,
    batch: int,
    tokens: int,
    dim: int,
    shared: bool,
    split: bool,
    out: Tensor,
    symmetric: bool = False,
) -> None:
    """Fill `out`, `[batch, tokens, dim]` and real like the kets. Each matrix has its own, unless they are `shared`.

    Real matrices are read as packed. If they are known to be `symmetric`, they take real kets, and are read only once.
    """
    block, many = fitted(dim, 64), 32 if short_of_registers(kets.device, dim) else 64
    programs = batch * cdiv(tokens, many) * cdiv(dim, block)
    form = "complex" if matrices.is_complex() else "symmetric" if symmetric else "packed"
    sizes = tokens, 0 if shared else tokens, dim, kets.is_complex(), form, split, block, many
    options = Options(num_stages=3, maxnreg=255)  # left to choose, the assembler spills
    launch(hermitian_matvec_kernel, programs, options, matrices, kets, norms, out, *sizes)
