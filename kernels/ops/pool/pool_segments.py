"""Pool rows, in sets that start at offsets."""

from qlayers.backends import Call
from qlayers.kernels.pool.pool import Sets, pool, pool_backward


def forward(call: Call) -> None:
    pool(call, Sets(call.batch, call.tokens, call.offsets))


def backward(call: Call) -> None:
    pool_backward(call, Sets(call.batch, call.tokens, call.offsets))
