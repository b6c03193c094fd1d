"""Kets from the rows of tables."""

from qlayers.backends import Call
from qlayers.kernels.kets.embedding_bwd import table_gradients
from qlayers.kernels.kets.polar import polar
from qlayers.kernels.kets.polar_rows import Table


def forward(call: Call) -> None:
    polar(call, Table(call.ids, call.rows, call.shortest))


def backward(call: Call) -> None:
    table_gradients(call, 1, None, call.result_gradient, None)
