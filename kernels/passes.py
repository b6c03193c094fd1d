"""The forward and backward pass of each operation, as a sequence of primitives.

Every operation on a mixture reaches its kets the same way: with H the Hermitian gradient of ρ, it computes the images
H ψ_l, and `_mixture_backward` does the rest.
"""

import torch
from torch import Tensor

from qlayers.backends.operations import Buffers, Call, Operands
from qlayers.kernels import matmul, projectors
from qlayers.kernels.coefficients import coefficients, coefficients_backward
from qlayers.kernels.gram import gram
from qlayers.kernels.hermitian import pack_hermitian
from qlayers.kernels.images import images
from qlayers.kernels.kronecker import contract, kronecker
from qlayers.kernels.launch import floats
from qlayers.kernels.pack import measure_norms, norms_of, pack
from qlayers.kernels.peaks import both_peaks, row_peaks
from qlayers.kernels.polar import polar
from qlayers.kernels.segments import table_gradients
from qlayers.kernels.superpose import superpose
from qlayers.kernels.tangent import tangent
from qlayers.kernels.weigh import weigh


def _split(call: Call) -> bool:
    """Whether to take three products. One, of scaled float16, is as exact as any of the lower precisions."""
    return call.precision == "float32"


def _present(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return tensor


def polar_forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    polar(operands, call.sizes, buffers.result)


def polar_backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    if operands.ids is not None:
        table_gradients(operands, call.sizes, None, upstream, None, False, out)
        return
    state, phase, _, _, mask, _ = operands
    tangent(
        state, None, upstream, call.sizes.batch, call.sizes.dim, out.state, phase=phase, out_phase=out.second, mask=mask
    )


def superpose_forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    result, norms, lengths = buffers
    superpose(operands, call.sizes, call.weighting == "norm", result, _present(norms), _present(lengths))


def superpose_backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    state, phase, ids, weights, mask, _ = operands
    batch, tokens, dim, _, _ = call.sizes
    norms, by_norm = _present(buffers.norms), call.weighting == "norm"
    incoming = floats(state, batch, 2 * dim)
    tangent(buffers.result, buffers.kept, upstream, batch, dim, incoming, "unit")
    if by_norm:
        weights, _ = coefficients(norms, None, batch, tokens, "norm")
    if ids is None:
        tangent(
            *(state, norms, incoming, batch * tokens, dim, out.state, "softmax" if by_norm else "shared"),
            phase=phase,
            out_phase=out.second,
            mask=mask,
            coefficients=weights,
            dots=out.weights,
            count=tokens,
        )
        return
    if out.weights is not None:
        tangent(
            state,
            norms,
            incoming,
            batch * tokens,
            dim,
            None,
            "shared",
            phase=phase,
            ids=ids,
            dots=out.weights,
            count=tokens,
        )
    if out.state is not None or out.second is not None:
        table_gradients(operands, call.sizes, norms, incoming, weights, by_norm, out)


def _coefficients(call: Call, operands: Operands, buffers: Buffers) -> tuple[Tensor, Tensor]:
    return coefficients(_present(buffers.norms), operands.weights, call.sizes.batch, call.sizes.tokens, call.weighting)


def _room_for_images(operands: Operands, out: Operands) -> Tensor:
    return torch.empty_like(operands.state) if out.state is None else out.state


def _mixture_backward(
    call: Call, operands: Operands, buffers: Buffers, weights: Tensor, incoming: Tensor, out: Operands
) -> None:
    """Turn the images H ψ_l into the gradients of the kets and the weights."""
    batch, tokens, dim, _, _ = call.sizes
    norms, radial, dots = _present(buffers.norms), None, out.weights
    source = operands.state, norms, incoming, batch * tokens, dim
    if call.weighting == "norm":  # a ket's gradient then depends on the whole sequence
        radial, all_dots = floats(norms, batch, tokens), floats(norms, batch, tokens)
        tangent(*source, None, mask=operands.mask, dots=all_dots)
        coefficients_backward(norms, None, all_dots, radial, batch, tokens, "norm")
    elif call.weighting == "trace" and dots is not None:
        dots = floats(norms, batch, tokens)
    tangent(*source, out.state, gain=2.0, mask=operands.mask, coefficients=weights, radial=radial, dots=dots)
    if dots is not out.weights:
        coefficients_backward(norms, operands.weights, _present(dots), _present(out.weights), batch, tokens, "trace")


def density_forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    batch, tokens, dim, _, _ = call.sizes
    norms = measure_norms(operands.state, None, operands.mask, _present(buffers.norms), batch * tokens, 0, dim)
    gram(operands.state, norms, *_coefficients(call, operands, buffers), dim, _split(call), buffers.result)


def density_backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    incoming, (batch, tokens, *_) = _room_for_images(operands, out), call.sizes
    images(upstream, operands.state, _present(buffers.norms), batch, tokens, False, _split(call), incoming)
    _mixture_backward(call, operands, buffers, _coefficients(call, operands, buffers)[0], incoming, out)


def _vector_planes(call: Call, operands: Operands) -> tuple[Tensor, Tensor]:
    vectors = _present(operands.vectors)
    norms = floats(vectors, call.sizes.rows)
    return pack(vectors, None, norms, call.sizes.rows, vectors.shape[1], True, _split(call)), norms


def _ket_planes(call: Call, operands: Operands, norms: Tensor) -> Tensor:
    batch, tokens, dim, _, _ = call.sizes
    return pack(operands.state, operands.mask, norms, batch * tokens, dim, False, _split(call))


def _born_to_kets(call: Call, buffers: Buffers, upstream: Tensor, peaks: Tensor, planes: Tensor, out: Tensor) -> None:
    batch, tokens, dim, _, second_dim = call.sizes
    weighed = weigh(_present(buffers.kept), upstream, None, peaks, batch * tokens, tokens, False, _split(call))
    matmul.combine_vectors(weighed, planes, peaks, tokens, dim * second_dim, out)


def _born_to_vectors(
    call: Call, buffers: Buffers, upstream: Tensor, weights: Tensor | None, peaks: Tensor, planes: Tensor
) -> Tensor:
    batch, tokens, dim, operators, second_dim = call.sizes
    weighed = weigh(_present(buffers.kept), upstream, weights, peaks, batch * tokens, tokens, True, _split(call))
    return matmul.combine_kets(weighed, planes, peaks, operators, dim * second_dim)


def _vectors_backward(operands: Operands, norms: Tensor, terms: Tensor, mode: str, out: Operands) -> None:
    vectors = _present(operands.vectors)
    operators, dim = vectors.shape
    if terms.shape[0] > 16:  # a few programs would add them one by one
        terms = terms.sum(0, keepdim=True)
    tangent(vectors, norms, terms, operators, dim, out.vectors, mode, gain=2.0, count=terms.shape[0])


def factored_forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    kets = _ket_planes(call, operands, _present(buffers.norms))
    weights, _ = _coefficients(call, operands, buffers)
    matmul.born(kets, _vector_planes(call, operands)[0], weights, call.sizes.tokens, buffers.kept, buffers.result)


def factored_backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    batch, tokens, _, operators, _ = call.sizes
    weights, largest = _coefficients(call, operands, buffers)
    by_row, by_operator = both_peaks(upstream, largest, batch, operators)
    vectors, vector_norms = _vector_planes(call, operands)
    if out.state is not None or out.weights is not None:
        incoming = _room_for_images(operands, out)
        _born_to_kets(call, buffers, upstream, by_row, vectors, incoming)
        _mixture_backward(call, operands, buffers, weights, incoming, out)
    del vectors
    if out.vectors is not None:
        kets = _ket_planes(call, operands, floats(upstream, batch, tokens))
        terms = _born_to_vectors(call, buffers, upstream, weights, by_operator, kets)
        _vectors_backward(operands, vector_norms, terms, "paired", out)


def _factors(call: Call, operands: Operands, buffers: Buffers) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    norms = _present(buffers.norms)
    return (operands.state, _present(operands.second)), (norms, norms.view(-1)[call.sizes.batch :])


def pair_forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    factors, norms = _factors(call, operands, buffers)
    for factor, own_norms in zip(factors, norms, strict=True):
        measure_norms(factor, None, None, own_norms, call.sizes.batch, 0, factor.shape[-1])
    kets = kronecker(factors, norms, call.sizes.batch, _split(call))
    matmul.born(kets, _vector_planes(call, operands)[0], None, 1, buffers.kept, buffers.result)


def pair_backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    batch, _, dim, operators, second_dim = call.sizes
    factors, norms = _factors(call, operands, buffers)
    by_row, by_operator = both_peaks(upstream, None, batch, operators)
    vectors, vector_norms = _vector_planes(call, operands)
    if out.state is not None or out.second is not None:
        joint = floats(upstream, batch, 2 * dim * second_dim)
        _born_to_kets(call, buffers, upstream, by_row, vectors, joint)
        for kept, gradient in enumerate((out.state, out.second)):
            if gradient is not None:
                contract(joint, factors, norms, batch, kept, gradient)
                tangent(factors[kept], norms[kept], gradient, batch, gradient.shape[-1], gradient, gain=2.0)
        del joint
    if out.vectors is not None:
        terms = _born_to_vectors(
            call, buffers, upstream, None, by_operator, kronecker(factors, norms, batch, _split(call))
        )
        _vectors_backward(operands, vector_norms, terms, "paired", out)


def _vectors_and_norms(call: Call, operands: Operands) -> tuple[Tensor, Tensor]:
    vectors = _present(operands.vectors)
    return vectors, norms_of(vectors, call.sizes.rows, call.sizes.dim)


def _expect(call: Call, operands: Operands, matrices: Tensor, clamp: bool, result: Tensor) -> None:
    planes = pack_hermitian(matrices, call.sizes.batch, call.sizes.dim, _split(call))
    projectors.expect(*planes, *_vectors_and_norms(call, operands), clamp, result)


def _expect_backward(
    call: Call, operands: Operands, matrices: Tensor, upstream: Tensor, out_matrices: Tensor | None, out: Operands
) -> None:
    vectors, norms = _vectors_and_norms(call, operands)
    if out_matrices is not None:
        projectors.sum_projectors(upstream, vectors, norms, call.sizes.batch, _split(call), out_matrices)
    if out.vectors is not None:
        planes = pack_hermitian(matrices, call.sizes.batch, call.sizes.dim, _split(call))
        _vectors_backward(operands, norms, projectors.pull_vectors(*planes, upstream, vectors, norms), "summed", out)


def dense_forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    _expect(call, operands, operands.state, False, buffers.result)


def dense_backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    _expect_backward(call, operands, operands.state, upstream, out.state, out)


def packed_forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    matrices = _present(buffers.kept)
    density_forward(call, operands, Buffers(matrices, buffers.norms))
    _expect(call, operands, matrices, call.weighting != "given", buffers.result)


def packed_backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    batch, _, dim, _, _ = call.sizes
    gradient = None if out.state is None and out.weights is None else floats(upstream, batch, dim, 2 * dim)
    _expect_backward(call, operands, _present(buffers.kept), upstream, gradient, out)
    if gradient is not None:
        density_backward(call, operands, buffers, gradient, out)


def applied_forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    batch, _, dim, operators, _ = call.sizes
    (vectors, norms), kept = _vectors_and_norms(call, operands), _present(buffers.kept)
    images(operands.state, vectors, norms, batch, operators, True, _split(call), kept)
    tangent(vectors, norms, kept, batch * operators, dim, None, "repeated", dots=buffers.result, count=operators)


def applied_backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    batch, _, dim, operators, _ = call.sizes
    (vectors, norms), kept = _vectors_and_norms(call, operands), _present(buffers.kept)
    if out.state is not None:
        gram(
            vectors,
            norms,
            upstream.view(batch, operators),
            row_peaks(upstream, batch, operators),
            dim,
            _split(call),
            out.state,
            shared=True,
        )
    if out.vectors is not None:
        tangent(vectors, norms, kept, operators, dim, out.vectors, "summed", gain=2.0, factors=upstream, count=batch)
