"""PennyLane's conventions, gate by gate and for whole templates."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qlayers as ql
from qlayers import functional as F
from tests.circuits.textbook import FIXED, WIRES, random_gates
from tests.contract.harness import kets
from tests.docs.pages import run_page

qml = pytest.importorskip("pennylane")
NAMES = {"h": "Hadamard", "rzz": "IsingZZ"}


def simulated(gates, angles, start):
    @qml.qnode(qml.device("default.qubit", wires=3))
    def run():
        qml.StatePrep(start, range(3))
        for name, wires, *slot in gates:
            getattr(qml, NAMES.get(name, name.upper()))(*[angles[place] for place in slot], wires=wires)
        return qml.state()

    return run()


@pytest.mark.parametrize("name", [*WIRES, "all"])
def test_gates(name):
    """The global phase must agree too."""
    gates = random_gates(3, 60, 4) if name == "all" else [(name, (2, 0)[: WIRES[name]], *[1] * (name not in FIXED))]
    angles, start, upstream = torch.randn(4, requires_grad=True), F.unit(kets(8).cdouble()), kets(8)
    found, expected = F.circuit(gates, angles, start=start.cfloat()), simulated(gates, angles.double(), start).cfloat()
    assert_close(found, expected)
    if name not in FIXED:
        assert_close(*[torch.autograd.grad(ket, angles, upstream) for ket in (found, expected)])


@pytest.mark.parametrize(
    ("qubits", "layers", "options"),
    [(1, 2, {}), (2, 2, {}), (4, 5, {}), (5, 2, {"ranges": [3, -1]}), (3, 3, {"reupload": True})],
    ids=str,
)
def test_a_torch_layer_s_weights_load_as_they_are(qubits, layers, options):
    wires, net = range(qubits), nn.Sequential(ql.Circuit(qubits, layers, **options), ql.PauliReadout("zxy"))

    @qml.qnode(qml.device("default.qubit", wires=qubits))
    def node(inputs, weight):
        if options.get("reupload"):
            for layer in range(layers):
                qml.AngleEmbedding(inputs, wires, rotation="Y")
                qml.StronglyEntanglingLayers(weight[layer : layer + 1], wires, ranges=[layer % (qubits - 1) + 1])
        else:
            qml.AngleEmbedding(inputs, wires, rotation="Y")
            qml.StronglyEntanglingLayers(weight, wires, **options)
        return [qml.expval(pauli(wire)) for pauli in (qml.Z, qml.X, qml.Y) for wire in wires]

    theirs = qml.qnn.TorchLayer(node, {"weight": (layers, qubits, 3)})
    net[0].load_state_dict(theirs.state_dict())
    x, upstream = torch.randn(6, qubits, requires_grad=True), torch.randn(6, 3 * qubits)
    found, expected = [
        (y := model(x), torch.autograd.grad(y, [x, *model.parameters()], upstream)) for model in (net, theirs)
    ]
    assert_close(found, expected)


def test_the_porting_page():
    @qml.qnode(qml.device("default.qubit", wires=3))
    def node(inputs, weights):
        qml.AngleEmbedding(inputs, range(3), rotation="Y")
        qml.StronglyEntanglingLayers(weights, range(3))
        return [qml.expval(qml.Z(wire)) for wire in range(3)]

    theirs, x = qml.qnn.TorchLayer(node, {"weights": (2, 3, 3)}), torch.randn(5, 3)
    assert_close(run_page("porting.md").from_torch_layer(theirs.weights)(x), theirs(x))
