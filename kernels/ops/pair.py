"""Measure the product of two kets."""

from qlayers.backends import Call
from qlayers.kernels import matmul, measuring
from qlayers.kernels.dispatch import in_pieces
from qlayers.kernels.kronecker import contract, kronecker
from qlayers.kernels.launch import floats, splits
from qlayers.kernels.pack import measure_norms
from qlayers.kernels.peaks import both_peaks
from qlayers.kernels.tangent import tangent


def _row_bytes(call: Call) -> int:
    return 8 * (call.first_dim * call.second_dim + call.operators + 64)


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    factors, norms = (call.first, call.second), call.norms.view(2, -1).unbind()
    for factor, own_norms in zip(factors, norms, strict=True):
        measure_norms(factor, None, None, own_norms, call.batch, 0, factor.shape[-1])
    kets = kronecker(factors, norms, call.batch, splits(call))
    matmul.born(kets, measuring.vector_planes(call)[0], None, 1, True, call.amplitudes, call.result)


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    factors, norms, batch = (call.first, call.second), call.norms.view(2, -1).unbind(), call.batch
    by_row, by_operator = both_peaks(call.result_gradient, None, batch, call.operators)
    vectors, vector_norms = measuring.vector_planes(call)
    if call.first_gradient is not None or call.second_gradient is not None:
        joint = floats(vectors, batch, 2 * call.first_dim * call.second_dim)
        measuring.born_to_kets(call, 1, by_row, vectors, joint)
        for kept, gradient in enumerate((call.first_gradient, call.second_gradient)):
            if gradient is not None:
                contract(joint, factors, norms, batch, kept, gradient)
                tangent(factors[kept], norms[kept], gradient, batch, gradient.shape[-1], gradient, gain=2.0)
        del joint
    if call.vectors_gradient is not None:
        kets = kronecker(factors, norms, batch, splits(call))
        measuring.born_to_vectors(call, 1, None, by_operator, kets, vector_norms)
