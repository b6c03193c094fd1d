"""What the operations on mixtures share.

Each reaches its kets the same way: with H the Hermitian gradient of ρ, it computes the images H ψ_l, and `pull_back`
does the rest.
"""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import floats, splits
from qlayers.kernels.kets.mixture_weights import coefficients
from qlayers.kernels.matrix.hermitian_matvec import images
from qlayers.kernels.matrix.outer_sum import gram
from qlayers.kernels.measure.kets_bwd_epilogue import pull_back
from qlayers.kernels.measure.kets_fwd_prologue import prepare


def wants_gradients(call: Call) -> bool:
    return call.kets_gradient is not None or call.weights_gradient is not None


def room_for_images(call: Call) -> Tensor:
    return torch.empty_like(call.kets) if call.kets_gradient is None else call.kets_gradient


def form_matrices(call: Call, out: Tensor) -> Tensor:
    """Fill `out` with the matrices, packed if it is real, and return the coefficients."""
    weights, peaks = floats(out, call.batch, call.tokens), floats(out, call.batch)
    prepare(call, weights, peaks, None)
    gram(call.kets, call.norms, weights, peaks, call.dim, splits(call), out)
    return weights


def pull_back_matrices(call: Call, upstream: Tensor, symmetric: bool = False) -> None:
    incoming = room_for_images(call)
    images(upstream, call.kets, call.norms, call.batch, call.tokens, call.dim, False, splits(call), incoming, symmetric)
    weights = torch.empty_like(call.norms)
    coefficients(call.norms, call.weights, weights, call.batch, call.tokens, call.weighting)
    pull_back(call, weights, incoming)
