"""Pool rows, and take the maximum over positions. The backward pass finds the winners again."""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.pool.max_gradient import NO_MAXIMUM, Winners
from qlayers.kernels.pool.pool import Sets, pool_backward
from qlayers.kernels.pool.pool_max import maximum


def _maximum(call: Call, out: Tensor | None, coefficients: Tensor | None, winners: Winners) -> Sets:
    sets = Sets(call.batch * call.positions * call.windows, call.tokens, None, call.over, call.positions, call.windows)
    pooling = call.sizes, call.picks, call.weights
    maximum(call.values, sets, out, winners, pooling, coefficients, call.weighting, call.bounded)
    return sets


def forward(call: Call) -> None:
    _maximum(call, call.result, call.norms, NO_MAXIMUM)


def backward(call: Call) -> None:
    wins = call.values.new_empty((call.batch, call.positions, call.windows, call.features), dtype=torch.int8)
    winners = Winners(wins, torch.empty_like(call.winners))
    pool_backward(call, _maximum(call, None, None, winners), winners)
