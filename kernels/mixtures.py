"""What the operations on mixtures share.

Each reaches its kets the same way: with H the Hermitian gradient of ρ, it computes the images H ψ_l, and `pull_back`
does the rest.
"""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.coefficients import coefficients, coefficients_backward
from qlayers.kernels.gram import gram
from qlayers.kernels.images import images
from qlayers.kernels.launch import floats, splits
from qlayers.kernels.pack import measure_norms
from qlayers.kernels.tangent import tangent


def coefficients_of(call: Call) -> tuple[Tensor, Tensor]:
    return coefficients(call.norms, call.weights, call.batch, call.tokens, call.weighting)


def wants_gradients(call: Call) -> bool:
    return call.kets_gradient is not None or call.weights_gradient is not None


def room_for_images(call: Call) -> Tensor:
    return torch.empty_like(call.kets) if call.kets_gradient is None else call.kets_gradient


def pull_back(call: Call, weights: Tensor, incoming: Tensor) -> None:
    """Turn the images H ψ_l into the gradients of the kets and the weights."""
    batch, tokens, norms, radial, dots = call.batch, call.tokens, call.norms, None, call.weights_gradient
    source = call.kets, norms, incoming, batch * tokens, call.dim
    if call.weighting == "norm":  # a ket's gradient then depends on the whole sequence
        radial, all_dots = floats(norms, batch, tokens), floats(norms, batch, tokens)
        tangent(*source, None, mask=call.mask, dots=all_dots)
        coefficients_backward(norms, None, all_dots, radial, batch, tokens, "norm")
    elif call.weighting == "trace" and dots is not None:
        dots = floats(norms, batch, tokens)
    mode = "length" if call.weighting == "length" else "own"
    tangent(*source, call.kets_gradient, mode, gain=2.0, mask=call.mask, coefficients=weights, radial=radial, dots=dots)
    if dots is not call.weights_gradient:
        coefficients_backward(norms, call.weights, dots, call.weights_gradient, batch, tokens, "trace")


def form_matrices(call: Call, out: Tensor) -> Tensor:
    """Fill `out` with the matrices, packed if it is real, and return the coefficients."""
    measure_norms(call.kets, None, call.mask, call.norms, call.batch * call.tokens, 0, call.dim)
    weights, peaks = coefficients_of(call)
    gram(call.kets, call.norms, weights, peaks, call.dim, splits(call), out)
    return weights


def pull_back_matrices(call: Call, upstream: Tensor) -> None:
    incoming = room_for_images(call)
    images(upstream, call.kets, call.norms, call.batch, call.tokens, call.dim, False, splits(call), incoming)
    pull_back(call, coefficients_of(call)[0], incoming)
