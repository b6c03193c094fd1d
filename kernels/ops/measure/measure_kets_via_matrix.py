"""Measure a mixture through its packed matrix."""

from qlayers.backends import Call
from qlayers.kernels.common.chunking import in_pieces
from qlayers.kernels.matrix import mixture_matrix
from qlayers.kernels.measure import matrices


def _row_bytes(call: Call) -> int:
    return 12 * call.dim * (call.dim + 16) + call.operators * (call.dim // 16 + 4)


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    mixture_matrix.form_matrices(call, call.matrices)
    matrices.expect(call, call.weighting in ("trace", "norm"))


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    wanted = mixture_matrix.wants_gradients(call)
    gradient = call.vectors.new_empty(call.batch, call.dim, call.dim) if wanted else None
    matrices.expect_backward(call, gradient)
    if gradient is not None:
        mixture_matrix.pull_back_matrices(call, gradient, symmetric=True)
