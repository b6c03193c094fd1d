"""The rows that a mask lets through."""

import torch

from qlayers.backends import Call
from qlayers.kernels.tensor.join_columns import Columns, join_columns


def forward(call: Call) -> None:
    fill = -1 if call.values.dtype == torch.int64 else 0
    join_columns(call.result, call.features, Columns(call.values, call.features), mask=call.mask, fill=fill)
