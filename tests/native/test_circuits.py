"""Circuits at each SIMD level: samples in lanes, lone samples, and kets of several blocks on several threads."""

import pytest
import torch

from qlayers import functional as F
from tests.circuits import textbook
from tests.circuits.test_circuit import check, layer_of
from tests.contract.harness import agree, kets
from tests.native.shapes import threads

SIZES = [(1, 19), (2, 1), (3, 40), (4, 1), (4, 35), (5, 2), (7, 1), (7, 33), (10, 3), (14, 1), (15, 3)]  # qubits, batch


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize(("qubits", "batch"), SIZES)
def test_random_gates_repeat_bit_for_bit_and_match_the_textbook(level, qubits, batch, has_start):
    gates = layer_of("ry", qubits)[::2] + textbook.random_gates(qubits, 30, 22, seed=qubits + batch)
    inputs, start = (torch.randn(batch, 19), torch.randn(3)), kets(batch, 2**qubits) if has_start else None

    def results():
        torch.manual_seed(1)
        return check(gates, qubits, *inputs, start=start)

    with threads(2 + has_start):
        assert all(map(torch.equal, results(), results()))


@pytest.mark.parametrize("paulis", ["z", "yxz"])
@pytest.mark.parametrize(("qubits", "batch"), SIZES)
def test_readout(level, qubits, batch, paulis):
    with threads(3):
        for state in (kets(batch, 2**qubits), torch.randn(batch, 2**qubits)):
            agree(F.pauli_expectations, textbook.pauli_expectations, state, paulis)
