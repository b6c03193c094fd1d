"""A superposition of the rows of tables."""

from qlayers.backends import Call
from qlayers.kernels.segments import table_gradients
from qlayers.kernels.superpose import sums_and_coefficients, superpose
from qlayers.kernels.tangent import tangent
from qlayers.kernels.tokens import Table


def forward(call: Call) -> None:
    superpose(call, Table(call.ids, call.rows, call.shortest))


def backward(call: Call) -> None:
    incoming, coefficients = sums_and_coefficients(call)
    if call.weights_gradient is not None:
        source = call.amplitude, call.norms, incoming, call.batch * call.tokens, call.dim
        table = Table(call.ids, call.rows, call.shortest)
        tangent(*source, None, "shared", phase=call.phase, table=table, dots=call.weights_gradient, count=call.tokens)
    if call.amplitude_gradient is not None or call.phase_gradient is not None:
        table_gradients(call, call.tokens, call.norms, incoming, coefficients)
