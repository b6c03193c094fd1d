"""All that comes after a mixture's backward products, in one launch: the gradients of kets, weights and vectors."""

from typing import Any

import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.keywords import launch_by_name
from qlayers.kernels.common.launch import cdiv, floats, kernel, parts_of, row_tile
from qlayers.kernels.common.multistage import own_tokens, schedule
from qlayers.kernels.kets.mixture_weights import sweep
from qlayers.kernels.kets.normalize_bwd import KetTile, normalize_backward_tile


@kernel
def mixture_bwd_epilogue_kernel(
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
    KETS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """`dots` is the gradient of the coefficients, and `adjoint` that of the weights or, under "norm", of the norms.

    In that case the kets' gradient depends on it, and is filled in a third stage.
    """
    MODE: tl.constexpr = "length" if WEIGHTING == "length" else "own"
    first, end, later = own_tokens(span, batch * tokens)
    if later < 0:
        if stages & 1:
            for top in range(first, end, KETS.rows):
                normalize_backward_tile(
                    kets,
                    norms,
                    images,
                    None if WEIGHTING == "norm" else out,
                    top,
                    end,
                    dim,
                    KETS,
                    MODE,
                    2.0,
                    mask=mask,
                    coefficients=coefficients,
                    dots=dots,
                )
        if adjoint is not None:
            tl.debug_barrier()
            if stages & 2:
                sweep(norms, weights, adjoint, first // tokens, end // tokens, batch, tokens, WEIGHTING, dots)
        if WEIGHTING == "norm":
            tl.debug_barrier()
            if stages & 4:
                for top in range(first, end, KETS.rows):
                    normalize_backward_tile(
                        kets,
                        norms,
                        images,
                        out,
                        top,
                        end,
                        dim,
                        KETS,
                        MODE,
                        2.0,
                        mask=mask,
                        coefficients=coefficients,
                        radial=adjoint,
                    )
    elif terms is not None:
        DOUBLING: tl.constexpr = "summed" if VECTORS.parts == 1 else "paired" if KETS.parts == 2 else "parted"
        normalize_backward_tile(
            vectors,
            vector_norms,
            terms,
            vectors_out,
            later * VECTORS.rows,
            operators,
            dim,
            VECTORS,
            DOUBLING,
            2.0,
            count,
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
    rows, block, options = row_tile(call.dim, fused=False)
    of_vectors: dict[str, Any] = {"operators": 0, "count": 0}
    if terms is not None:
        of_vectors = dict(
            vectors=call.vectors,
            vector_norms=vector_norms,
            terms=terms,
            vectors_out=call.vectors_gradient,
            operators=call.operators,
            count=terms.shape[0],
            VECTORS=KetTile(rows, block, parts_of(call.vectors)),
        )
    for programs, span, stages in schedule(by_token, batch, tokens, rows, kets.device):
        programs += cdiv(of_vectors["operators"], rows) if stages & 1 else 0
        launch_by_name(
            mixture_bwd_epilogue_kernel,
            programs,
            options,
            kets=kets,
            mask=call.mask,
            weights=call.weights,
            norms=call.norms,
            images=images,
            coefficients=coefficients,
            dots=dots,
            adjoint=adjoint,
            out=call.kets_gradient,
            batch=batch,
            tokens=tokens,
            span=span,
            stages=stages,
            dim=call.dim,
            WEIGHTING=weighting,
            KETS=KetTile(rows, block, parts_of(kets)),
            **of_vectors,
        )
