"""A superposition of the rows of tables."""

from qlayers.backends import Call
from qlayers.kernels.kets.embedding_bwd import table_gradients
from qlayers.kernels.kets.superpose import superpose, superpose_backward
from qlayers.kernels.kets.table_rows import table_of


def forward(call: Call) -> None:
    superpose(call, table_of(call))


def backward(call: Call) -> None:
    incoming, coefficients = superpose_backward(call, table_of(call), None, None)
    if call.amplitude_gradient is not None or call.phase_gradient is not None:
        table_gradients(call, call.tokens, call.norms, incoming, coefficients)
