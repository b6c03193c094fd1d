"""What the measurements share: expectations of whole matrices, and the gradient of the vectors."""

from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import splits
from qlayers.kernels.common.split_reduce import few_terms
from qlayers.kernels.kets.normalize_bwd import normalize_backward
from qlayers.kernels.kets.normalize_fwd import norms_of
from qlayers.kernels.matrix.hermitian import pack_hermitian
from qlayers.kernels.measure import projectors


def pull_back_vectors(call: Call, norms: Tensor, terms: Tensor, mode: str) -> None:
    """The mode says how complex vectors were doubled. Real ones never are."""
    (operators, dim), real = call.vectors.shape, not call.vectors.is_complex()
    mode, out = "summed" if real else mode, call.vectors_gradient
    normalize_backward(call.vectors, norms, terms, operators, dim, out, mode, gain=2.0, count=terms.shape[0], real=real)


def vector_norms(call: Call) -> Tensor:
    return norms_of(call.vectors, call.operators, call.dim)


def expect(call: Call, clamp: bool) -> None:
    """Measure `call.matrices`, which are complex or packed."""
    planes = pack_hermitian(call.matrices, call.batch, call.dim, splits(call))
    projectors.expect(*planes, call.vectors, vector_norms(call), clamp, call.result)


def expect_backward(call: Call, matrices_gradient: Tensor | None) -> None:
    norms, upstream = vector_norms(call), call.result_gradient
    if matrices_gradient is not None:
        projectors.sum_projectors(upstream, call.vectors, norms, call.batch, splits(call), matrices_gradient)
    if call.vectors_gradient is not None:
        planes = pack_hermitian(call.matrices, call.batch, call.dim, splits(call))
        terms = projectors.pull_vectors(*planes, upstream, call.vectors, norms)
        pull_back_vectors(call, norms, few_terms(terms), "summed")
