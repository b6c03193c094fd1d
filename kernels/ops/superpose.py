"""A superposition of tokens."""

from qlayers.backends import Call
from qlayers.kernels.superpose import sums_and_coefficients, superpose
from qlayers.kernels.tangent import tangent
from qlayers.kernels.tokens import NO_TABLE


def forward(call: Call) -> None:
    superpose(call, NO_TABLE)


def backward(call: Call) -> None:
    incoming, coefficients = sums_and_coefficients(call)
    tangent(
        *(call.amplitude, call.norms, incoming, call.batch * call.tokens, call.dim, call.amplitude_gradient),
        "softmax" if call.weighting == "norm" else "shared",
        phase=call.phase,
        out_phase=call.phase_gradient,
        mask=call.mask,
        coefficients=coefficients,
        dots=call.weights_gradient,
        count=call.tokens,
    )
