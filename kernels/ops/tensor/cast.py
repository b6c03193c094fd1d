"""A change of precision."""

from qlayers.backends import Call
from qlayers.kernels.tensor.join_columns import Columns, join_columns


def forward(call: Call) -> None:
    if call.result.is_complex():
        call.result.copy_(call.values)
    else:
        join_columns(call.result, call.batch, Columns(call.values, call.batch))
