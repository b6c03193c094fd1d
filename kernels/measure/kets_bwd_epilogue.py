"""All that comes after a mixture's backward products, in one launch: the gradients of kets, weights and vectors."""

import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import cdiv, floats, kernel, launch, parts_of, row_tile
from qlayers.kernels.common.multistage import own_tokens, schedule
from qlayers.kernels.kets.mixture_weights import sweep
from qlayers.kernels.kets.normalize_bwd import tangent_rows


@triton.jit
def _tokens(
    kets: tl.tensor,
    mask: tl.tensor,
    norms: tl.tensor,
    images: tl.tensor,
    coefficients: tl.tensor,
    radial: tl.tensor,
    dots: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    dim: tl.tensor,
    MODE: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for top in range(first, end, ROWS):
        tangent_rows(
            kets,
            None,
            None,
            mask,
            norms,
            images,
            None,
            coefficients,
            radial,
            dots,
            out,
            None,
            top,
            end,
            1,
            dim,
            MODE,
            2.0,
            0.0,
            True,
            PARTS,
            ROWS,
            BLOCK,
        )


@kernel
def pull_back_kernel(
    kets: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    norms: tl.tensor,
    images: tl.tensor,
    coefficients: tl.tensor,
    dots: tl.tensor,
    adjoint: tl.tensor,
    out: tl.tensor,
    vectors: tl.tensor,
    vector_norms: tl.tensor,
    terms: tl.tensor,
    vectors_out: tl.tensor,
    batch: tl.int64,
    tokens: tl.int64,
    span: tl.int64,
    stages: tl.int64,
    operators: tl.int64,
    count: tl.int64,
    dim: tl.tensor,
    WEIGHTING: tl.constexpr,
    PARTS: tl.constexpr,
    VECTOR_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`adjoint` is what the sweep makes of the dots. Under "norm" a ket's gradient needs it, and so comes last."""
    MODE: tl.constexpr = "length" if WEIGHTING == "length" else "own"
    first, end, later = own_tokens(span, batch * tokens)
    if later < 0:
        if stages & 1:
            _tokens(
                kets,
                mask,
                norms,
                images,
                coefficients,
                None,
                dots,
                None if WEIGHTING == "norm" else out,
                first,
                end,
                dim,
                MODE,
                PARTS,
                ROWS,
                BLOCK,
            )
        if adjoint is not None:
            tl.debug_barrier()
            if stages & 2:
                sweep(
                    norms, weights, dots, adjoint, None, None, first // tokens, end // tokens, batch, tokens, WEIGHTING
                )
        if WEIGHTING == "norm":
            tl.debug_barrier()
            if stages & 4:
                _tokens(
                    kets,
                    mask,
                    norms,
                    images,
                    coefficients,
                    adjoint,
                    None,
                    out,
                    first,
                    end,
                    dim,
                    MODE,
                    PARTS,
                    ROWS,
                    BLOCK,
                )
    elif terms is not None:
        tangent_rows(
            vectors,
            None,
            None,
            None,
            vector_norms,
            terms,
            None,
            None,
            None,
            None,
            vectors_out,
            None,
            later * ROWS,
            operators,
            count,
            dim,
            "summed" if VECTOR_PARTS == 1 else "paired" if PARTS == 2 else "parted",
            2.0,
            0.0,
            True,
            VECTOR_PARTS,
            ROWS,
            BLOCK,
        )


def pull_back(
    call: Call, coefficients: Tensor, images: Tensor, terms: Tensor | None = None, vector_norms: Tensor | None = None
) -> None:
    """Turn the images H ψ_l into the gradients of the kets and the weights, and `terms` into that of the vectors."""
    kets, batch, tokens, weighting = call.kets, call.batch, call.tokens, call.weighting
    dots, adjoint = call.weights_gradient, None
    by_token: tuple[bool, ...] = (True,)
    if weighting == "norm":
        dots, adjoint, by_token = floats(kets, batch, tokens), floats(kets, batch, tokens), (True, False, True)
    elif weighting == "trace" and dots is not None:
        dots, adjoint, by_token = floats(kets, batch, tokens), dots, (True, False)
    tensors = kets, call.mask, call.weights, call.norms, images, coefficients, dots, adjoint, call.kets_gradient
    others = (None,) * 4 if terms is None else (call.vectors, vector_norms, terms, call.vectors_gradient)
    operators, count = (0, 0) if terms is None else (call.operators, terms.shape[0])
    rows, block, options = row_tile(call.dim, fused=False)
    constants = call.dim, weighting, parts_of(kets), 2 if terms is None else parts_of(call.vectors), rows, block
    for programs, span, stages in schedule(by_token, batch, tokens, rows, kets.device):
        programs += cdiv(operators, rows) if stages & 1 else 0
        launch(
            pull_back_kernel,
            programs,
            options,
            *tensors,
            *others,
            batch,
            tokens,
            span,
            stages,
            operators,
            count,
            *constants,
        )
