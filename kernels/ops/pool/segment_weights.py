"""The coefficient of each token, in sets that start at offsets."""

from qlayers.backends import Call
from qlayers.kernels.kets.mixture_weights import coefficients, coefficients_backward


def forward(call: Call) -> None:
    coefficients(call.norms, call.weights, call.result, call.batch, call.tokens, call.weighting, offsets=call.offsets)


def backward(call: Call) -> None:
    coefficients_backward(call, call.offsets)
