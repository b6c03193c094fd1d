"""The coefficient of each token of a mixture."""

from qlayers.backends import Call
from qlayers.kernels.kets.mixture_weights import coefficients, coefficients_backward


def forward(call: Call) -> None:
    coefficients(call.norms, call.weights, call.result, call.batch, call.tokens, call.weighting)


def backward(call: Call) -> None:
    coefficients_backward(call, None)
