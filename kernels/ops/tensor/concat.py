"""The rows of two tensors, end to end."""

from qlayers.backends import Call
from qlayers.kernels.tensor.join_columns import Columns, join_columns


def forward(call: Call) -> None:
    columns = Columns(call.first, call.features), Columns(call.second, call.columns, call.features)
    join_columns(call.result, call.features + call.columns, *columns)
