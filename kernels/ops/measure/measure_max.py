"""The largest probability over tokens. Each is measured as a state of its own, and again in the backward pass."""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.chunking import in_pieces
from qlayers.kernels.common.launch import floats
from qlayers.kernels.kets.kronecker import Factors, kronecker, pull_back_factors, pull_back_gate
from qlayers.kernels.kets.normalize_fwd import norms_of
from qlayers.kernels.measure.kets import measure, measure_backward
from qlayers.kernels.pool.max_gradient import Winners
from qlayers.kernels.pool.pool import Sets
from qlayers.kernels.pool.pool_max import maximum


def _row_bytes(call: Call) -> int:
    return call.tokens * (24 * call.vectors.shape[1] + 28 * call.operators + 768)


def _measured(call: Call, keep: bool) -> tuple[Call, Factors | None, Tensor | None]:
    """Measure each token by itself. Return that call of `measure_kets`, the factors and the gate's norm, if any."""
    kets, count, dim, factors, gate_norm = call.first, call.batch * call.tokens, call.vectors.shape[1], None, None
    if call.second is not None:
        dims = call.dim, call.second_dim
        norms = norms_of(call.first, count, dims[0], call.mask), norms_of(call.second, count, dims[1], call.mask)
        factors = Factors((call.first, call.second), norms, dims)
        gate_norm = None if call.gate is None else norms_of(call.gate, 1, dim)
        kets = kronecker(factors, kets.new_empty((count, dim)), call.gate, gate_norm)
    each = Call(**vars(call) | {"batch": count, "tokens": 1, "dim": dim}, kets=kets, weights=None, weighting="trace")
    each.norms, each.coefficients, each.result = (
        floats(kets, count),
        floats(kets, count),
        floats(kets, count, call.operators),
    )
    each.amplitudes = kets.new_empty((count, call.operators)) if keep else None
    measure(each)
    return each, factors, gate_norm


@in_pieces(_row_bytes)
def forward(call: Call) -> None:
    sets = Sets(call.batch * call.tokens, 1, None, call.mask, call.tokens)
    maximum(_measured(call, False)[0].result, sets, call.result, Winners(call.reaches, call.leaders))


@in_pieces(_row_bytes)
def backward(call: Call) -> None:
    each, factors, gate_norm = _measured(call, True)
    each.result, each.weights_gradient, each.kets_gradient = None, None, call.first_gradient
    if factors is not None:
        wanted = any([x is not None for x in (call.first_gradient, call.second_gradient, call.gate_gradient)])
        each.kets_gradient = torch.empty_like(each.kets) if wanted else None
    measure_backward(each, Winners(call.reaches, call.leaders), call.tokens)
    if factors is None or each.kets_gradient is None:
        return
    if gate_norm is not None:
        pull_back_gate(call, factors, gate_norm, each.kets_gradient)
    pull_back_factors(call, factors, each.kets_gradient, 1.0, call.mask)
