"""Measure a mixture through its packed matrix."""

from qlayers.backends import Call
from qlayers.kernels import measuring, mixtures
from qlayers.kernels.confine import confine_for_mixture
from qlayers.kernels.dispatch import in_pieces
from qlayers.kernels.launch import floats


def _row_bytes(call: Call) -> int:
    return 12 * call.dim * (call.dim + 16) + call.operators * (call.dim // 16 + 4)


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    weights = mixtures.form_matrices(call, call.matrices)
    measuring.expect(call, call.weighting != "length")
    confine_for_mixture(call, weights)


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    gradient = floats(call.kets, call.batch, call.dim, 2 * call.dim) if mixtures.wants_gradients(call) else None
    measuring.expect_backward(call, gradient)
    if gradient is not None:
        mixtures.pull_back_matrices(call, gradient)
