"""All that comes before a mixture's product, in one launch: norms, coefficients, and the planes of both operands."""

import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import cdiv, kernel, launch, parts_of, splits
from qlayers.kernels.common.multistage import own_tokens, schedule
from qlayers.kernels.kets.mixture_weights import sweep
from qlayers.kernels.kets.normalize_fwd import pack_rows, packing_tile


@kernel
def prepare_kernel(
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
    pitch: tl.tensor,
    WEIGHTING: tl.constexpr,
    PARTS: tl.constexpr,
    VECTOR_PARTS: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, end, later = own_tokens(span, batch * tokens)
    if later < 0:
        if stages & 1:
            for top in range(first, end, ROWS):
                pack_rows(
                    kets, None, mask, norms, ket_planes, top, end, 0, dim, pitch, 0.0, PARTS, 0, SPLIT, ROWS, BLOCK
                )
        tl.debug_barrier()
        if stages & 2:
            sweep(
                norms,
                weights,
                None,
                coefficients,
                peaks,
                None,
                first // tokens,
                end // tokens,
                batch,
                tokens,
                WEIGHTING,
            )
    elif vectors is not None:
        pack_rows(
            vectors,
            None,
            None,
            None,
            vector_planes,
            later * ROWS,
            operators,
            0,
            dim,
            pitch,
            0.0,
            VECTOR_PARTS,
            PARTS if VECTOR_PARTS == 2 else 0,
            SPLIT,
            ROWS,
            BLOCK,
        )


def prepare(call: Call, coefficients: Tensor, peaks: Tensor | None, planes: tuple[Tensor, Tensor] | None) -> None:
    """Fill the call's norms, the coefficients, and if given their peaks and the planes of the kets and the vectors."""
    kets, batch, tokens, dim = call.kets, call.batch, call.tokens, call.dim
    parts = 2 if kets.is_complex() else 1
    rows, block, options = packing_tile(dim, parts)
    vectors, operators, pitch = (call.vectors, call.operators, planes[0].shape[2]) if planes else (None, 0, None)
    tensors = kets, call.mask, call.weights, vectors, call.norms, coefficients, peaks, *(planes or (None, None))
    constants = dim, pitch, call.weighting, parts, parts_of(call.vectors) if planes else 2, splits(call), rows, block
    for programs, span, stages in schedule((True, False), batch, tokens, rows, kets.device):
        programs += cdiv(operators, rows) if stages & 1 else 0
        launch(prepare_kernel, programs, options, *tensors, batch, tokens, span, stages, operators, *constants)
