"""Circuits one gate at a time, and random lists of gates."""

import random

import torch

from tests.contract import textbook

I, X, Y, Z = torch.tensor([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]).cdouble()  # noqa: E741
ONE = (I - Z) / 2
PAULIS = {"x": X, "y": Y, "z": Z}
FIXED = PAULIS | {
    "h": (X + Z) / 2**0.5,
    "s": I + (1j - 1) * ONE,
    "t": I + (1j**0.5 - 1) * ONE,
    "cnot": torch.block_diag(I, X),
    "cz": torch.block_diag(I, Z),
    "swap": torch.eye(4, dtype=torch.cdouble)[[0, 2, 1, 3]],
}
# Each gate is exp(−i t G / 2), where G² is a projector.
GENERATORS = {"rzz": torch.kron(Z, Z)}
for letter, pauli in PAULIS.items():
    GENERATORS |= {f"r{letter}": pauli, f"cr{letter}": torch.kron(ONE, pauli)}
WIRES = {name: len(matrix) // 2 for name, matrix in (FIXED | GENERATORS).items()}


def apply(matrices, wires, kets):
    qubits = kets.shape[-1].bit_length() - 1
    axes, last = [wire - qubits for wire in wires], list(range(-len(wires), 0))
    moved = kets.unflatten(-1, [2] * qubits).movedim(axes, last)
    rows = moved.reshape(*kets.shape[:-1], 2 ** (qubits - len(wires)), 2 ** len(wires))
    return (rows @ matrices.to(kets.dtype).mT).reshape(moved.shape).movedim(last, axes).flatten(-qubits)


def circuit(gates, *angles, start=None, num_qubits=None):
    given = [*angles, *([] if start is None else [start])]
    batch = torch.broadcast_shapes(*[x.shape[:-1] for x in given])
    dtype = torch.promote_types(given[0].dtype if given else torch.float64, torch.complex64)
    if start is None:
        start = (torch.arange(2**num_qubits) == 0).double()
    kets = textbook.unit(start).to(dtype).expand(*batch, start.shape[-1])
    slots = [angle for tensor in angles for angle in tensor.unbind(-1)]
    for name, wires, *slot in gates:
        if slot:
            half, generator = slots[slot[0]][..., None, None] / 2, GENERATORS[name].to(dtype)
            square = generator @ generator
            matrices = torch.eye(len(square)) - square + half.cos() * square - 1j * half.sin() * generator
        kets = apply(matrices if slot else FIXED[name], wires, kets)
    return kets


def pauli_expectations(kets, paulis):
    kets = textbook.complex_(textbook.unit(kets))
    wires = range(kets.shape[-1].bit_length() - 1)
    return torch.stack([(kets.conj() * apply(PAULIS[x], [q], kets)).sum(-1).real for x in paulis for q in wires], -1)


def random_gates(qubits, count, slots, seed=0, names=tuple(WIRES)):
    draw = random.Random(seed)
    names = [name for name in names if WIRES[name] <= qubits and (slots or name in FIXED)]
    gates = [(name, tuple(draw.sample(range(qubits), WIRES[name]))) for name in draw.choices(names, k=count)]
    return [gate if gate[0] in FIXED else (*gate, draw.randrange(slots)) for gate in gates]
