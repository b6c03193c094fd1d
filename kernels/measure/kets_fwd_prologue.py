"""All that comes before a mixture's product, in one launch: norms, coefficients, and the planes of both operands."""

import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import cdiv, kernel, launch, parts_of, splits
from qlayers.kernels.common.multistage import own_tokens, schedule
from qlayers.kernels.kets.mixture_weights import sweep
from qlayers.kernels.kets.normalize_fwd import pack_rows, packing


@kernel
def mixture_fwd_prologue_kernel(
    kets: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    vectors: tl.tensor,
    norms: tl.tensor,
    coefficients: tl.tensor,
    peaks: tl.tensor,
    ket_planes: tl.tensor,
    vector_planes: tl.tensor,
    batch: tl.int64,
    tokens: tl.int64,
    span: tl.int64,
    stages: tl.int64,
    operators: tl.int64,
    dim: tl.tensor,
    WEIGHTING: tl.constexpr,
    KETS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    first, end, later = own_tokens(span, batch * tokens)
    if later < 0:
        if stages & 1:
            for top in range(first, end, KETS.rows):
                pack_rows(kets, norms, ket_planes, top, end, dim, KETS, mask)
        tl.debug_barrier()
        if stages & 2:
            sweep(norms, weights, coefficients, first // tokens, end // tokens, batch, tokens, WEIGHTING, peaks=peaks)
    elif vectors is not None:
        pack_rows(vectors, None, vector_planes, later * VECTORS.rows, operators, dim, VECTORS)


def prepare(call: Call, coefficients: Tensor, peaks: Tensor | None, planes: tuple[Tensor, Tensor] | None) -> None:
    """Fill the call's norms, the coefficients, and if given their peaks and the planes of the kets and the vectors."""
    kets, batch, tokens, dim = call.kets, call.batch, call.tokens, call.dim
    vectors, operators = (call.vectors, call.operators) if planes else (None, 0)
    (tile, vector_tile), options = packing(dim, parts_of(kets), parts_of(call.vectors) if planes else 2, splits(call))
    tensors = kets, call.mask, call.weights, vectors, call.norms, coefficients, peaks, *(planes or (None, None))
    for programs, span, stages in schedule((True, False), batch, tokens, tile.rows, kets.device):
        programs += cdiv(operators, vector_tile.rows) if stages & 1 else 0
        sizes = batch, tokens, span, stages, operators, dim
        launch(mixture_fwd_prologue_kernel, programs, options, *tensors, *sizes, call.weighting, tile, vector_tile)
