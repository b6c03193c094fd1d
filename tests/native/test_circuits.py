"""Circuits at each SIMD level: samples in lanes, lone samples, and kets of several blocks on several threads."""

import pytest
import torch

from qlayers import functional as F
from tests.circuits import textbook
from tests.circuits.test_circuit import check, layer_of
from tests.contract.harness import agree, evaluate, kets
from tests.dropin.cases import assert_close, assert_equal
from tests.native.shapes import threads

SIZES = [(1, 19), (2, 1), (3, 40), (4, 1), (4, 35), (5, 2), (7, 1), (7, 33), (10, 3), (15, 1), (14, 3)]  # qubits, batch


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize(("qubits", "batch"), SIZES)
def test_random_gates_repeat_bit_for_bit_and_match_the_textbook(level, qubits, batch, has_start):
    gates = layer_of("ry", qubits)[::2] + textbook.random_gates(qubits, 30, 22, seed=qubits + batch)
    inputs, start = (torch.randn(batch, 19), torch.randn(3)), kets(batch, 2**qubits) if has_start else None

    check(gates, qubits, *inputs, start=start)

    def function(*inputs):
        return F.circuit(gates, *inputs[:2], start=inputs[2], num_qubits=qubits)

    alone, upstream = evaluate(function, [*inputs, start])
    with threads(2 + has_start):
        first, second = [evaluate(function, [*inputs, start], upstream)[0] for _ in range(2)]
    assert_equal(first, second)
    assert_close(first, alone)


@pytest.mark.parametrize("paulis", ["z", "yxz"])
@pytest.mark.parametrize(("qubits", "batch"), SIZES)
def test_readout(level, qubits, batch, paulis):
    def on_threads(state, paulis):
        with threads(3):
            return F.pauli_expectations(state, paulis)

    for state in (kets(batch, 2**qubits), torch.randn(batch, 2**qubits)):
        agree(on_threads, textbook.pauli_expectations, state, paulis)
