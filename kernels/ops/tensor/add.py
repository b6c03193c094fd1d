"""The sum of two flat tensors."""

from qlayers.backends import Call
from qlayers.kernels.tensor.join_columns import Columns, join_columns


def forward(call: Call) -> None:
    join_columns(call.result, call.entries, Columns(call.first, call.entries), Columns(call.second, call.entries))
