"""What the measurements share: the Born rule on the amplitudes of kets, and expectations of whole matrices."""

from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels import matmul, projectors
from qlayers.kernels.hermitian import pack_hermitian
from qlayers.kernels.launch import floats, splits
from qlayers.kernels.pack import norms_of, pack
from qlayers.kernels.tangent import tangent
from qlayers.kernels.weigh import weigh


def vector_planes(call: Call) -> tuple[Tensor, Tensor]:
    """The planes of the doubled unit vectors, and their norms."""
    norms = floats(call.vectors, call.operators)
    return pack(call.vectors, None, norms, call.operators, call.vectors.shape[1], True, splits(call)), norms


def _weighed(call: Call, tokens: int, weights: Tensor | None, peaks: Tensor, by_operator: bool) -> Tensor:
    sizes = call.batch * tokens, tokens, call.operators
    return weigh(call.amplitudes, call.result_gradient, weights, peaks, *sizes, by_operator, splits(call))


def born_to_kets(call: Call, tokens: int, peaks: Tensor, vectors: Tensor, out: Tensor) -> None:
    matmul.combine_vectors(
        _weighed(call, tokens, None, peaks, False), vectors, peaks, tokens, call.vectors.shape[1], out
    )


def born_to_vectors(
    call: Call, tokens: int, weights: Tensor | None, peaks: Tensor, kets: Tensor, norms: Tensor
) -> None:
    terms = matmul.combine_kets(_weighed(call, tokens, weights, peaks, True), kets, peaks, *call.vectors.shape)
    _pull_back_vectors(call, norms, terms, "paired")


def _pull_back_vectors(call: Call, norms: Tensor, terms: Tensor, mode: str) -> None:
    if terms.shape[0] > 16:  # a few programs would add them one by one
        terms = terms.sum(0, keepdim=True)
    operators, dim = call.vectors.shape
    tangent(call.vectors, norms, terms, operators, dim, call.vectors_gradient, mode, gain=2.0, count=terms.shape[0])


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
        _pull_back_vectors(call, norms, projectors.pull_vectors(*planes, upstream, call.vectors, norms), "summed")
