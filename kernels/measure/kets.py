"""Measuring kets through their amplitudes ⟨v_g|ψ_l⟩: two launches forward, and three backward."""

from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import floats, parts_of, splits
from qlayers.kernels.common.sort_padding import compact
from qlayers.kernels.kets.normalize_fwd import empty_planes
from qlayers.kernels.matrix import mixture_matrix
from qlayers.kernels.measure import split_fp16_gemm
from qlayers.kernels.measure.kets_bwd_epilogue import pull_back
from qlayers.kernels.measure.kets_bwd_prologue import backward_operands
from qlayers.kernels.measure.kets_fwd_prologue import prepare
from qlayers.kernels.measure.matrices import pull_back_vectors
from qlayers.kernels.pool.max_gradient import Winners


def measure(call: Call) -> Tensor:
    """The forward pass of a call like that of `measure_kets`. Return the coefficients."""
    kets, split = call.kets, splits(call)
    width = call.dim * (2 if kets.is_complex() else 1)
    planes = (
        empty_planes(kets, call.batch * call.tokens, width, split),
        empty_planes(kets, parts_of(call.vectors) * call.operators, width, split),
    )
    coefficients = floats(kets, call.batch, call.tokens) if call.coefficients is None else call.coefficients
    prepare(call, coefficients, None, planes)
    split_fp16_gemm.born_rule(
        *planes,
        call.norms,
        coefficients,
        call.tokens,
        call.weighting in ("trace", "norm"),
        call.amplitudes,
        call.result,
        parts_of(call.vectors),
    )
    return coefficients


def measure_backward(call: Call, winners: Winners, group: int) -> None:
    images = mixture_matrix.room_for_images(call) if mixture_matrix.wants_gradients(call) else None
    columns, width = call.dim * parts_of(call.kets), call.operators * parts_of(call.vectors)
    order = compact(call.norms, call.batch, call.tokens, width * columns)
    to_kets, to_vectors, vector_norms = backward_operands(
        call, call.coefficients, images is not None, None, order, winners, group
    )
    terms = split_fp16_gemm.backward_products(to_kets, to_vectors, call.norms, order, width, columns, images)
    if images is not None:
        pull_back(call, call.coefficients, images, terms, vector_norms)
    elif terms is not None:
        pull_back_vectors(call, vector_norms, terms, "paired" if call.kets.is_complex() else "parted")
