"""`circuit` with a list of gates of the user's own, under torch.compile, torch.export, ONNX and torch.func."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import qlayers as ql
from qlayers import functional as F
from tests.dropin.cases import assert_close, kets, step
from tests.dropin.test_compile import compiled_once, fresh_compiler  # noqa: F401
from tests.dropin.test_export import exported


class Net(nn.Module):
    """Two lists of gates, angles that broadcast, a start, the layer, and each way of reading a state."""

    def __init__(self):
        super().__init__()
        self.gates = [("ry", (1,), 3), ("cnot", (1, 2)), ("rx", (2,), 0), ("rzz", (0, 2), 1), ("cz", (1, 2))]
        self.angles, self.layer = nn.Parameter(torch.randn(2)), ql.Circuit(2, 1)

    def forward(self, x, start):
        first = F.circuit(self.gates, self.angles, x, start=start[:, None])
        second = F.circuit([("h", (0,)), ("crz", (0, 1), 1)], x)
        states = first, F.tensor_product(second, self.layer(x))
        mixed = F.pauli_expectations(F.mix(first))[:, None]
        return torch.cat([F.pauli_expectations(state, "zy") for state in states], -1) + mixed.sum(-1, True)


def make_inputs(batch, length):
    return torch.randn(batch, length, 2), kets(batch, 8)


@pytest.mark.parametrize("backend", ["native", "reference"], indirect=True)
def test_one_graph_serves_every_size(backend):
    net = Net()
    fast = compiled_once(net, backend="aot_eager" if backend == "native" else "eager")
    for inputs in (make_inputs(3, 7), make_inputs(5, 12)):
        assert_close(step(net, inputs, fast), step(net, inputs))


def test_a_compiled_function_follows_its_gates():
    fast, angles = torch.compile(F.circuit, backend="eager", fullgraph=True), torch.randn(3, 2)
    for gates in ([("ry", (0,), 0)], [("ry", (1,), 1)], [("ry", (2,), 0)], [("rx", (2,), 0)]):
        assert_close(fast(gates, angles), F.circuit(gates, angles))


def test_inductor_does_not_overwrite_the_kets_that_the_backward_pass_starts_from():
    layer, inputs = ql.Circuit(3, 2), [torch.randn(5, 3)]

    def function(x):
        ket = layer(x)
        return torch.cat([torch.view_as_real(ket).square().flatten(1), F.pauli_expectations(ket)], 1)

    assert_close(step(layer, inputs, torch.compile(function, fullgraph=True)), step(layer, inputs, function))


def test_a_saved_program_runs_at_other_sizes():
    net, inputs = Net(), make_inputs(5, 12)
    assert_close(exported(net, make_inputs(3, 7)).module()(*inputs), net(*inputs))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name:UserWarning")
def test_onnx():
    from tests.dropin.test_onnx import TOKENS, check

    check(Net().eval(), make_inputs, [TOKENS, {0: Dim.DYNAMIC}])


def test_vmap():
    net, inputs = Net(), make_inputs(3, 7)
    assert_close(torch.vmap(lambda x, start: net(x[None], start[None])[0])(*inputs), net(*inputs))
