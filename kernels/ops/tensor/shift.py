"""A slice or a padding of each row."""

from qlayers.backends import Call
from qlayers.kernels.tensor.join_columns import Columns, join_columns


def forward(call: Call) -> None:
    start = call.start if call.pads else -call.start
    join_columns(call.result, call.length, Columns(call.values, call.features, start))
