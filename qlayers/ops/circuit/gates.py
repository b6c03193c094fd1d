"""The gates, and the text in which a list of them is handed to the operation.

A text such as "ry 0 a0;rz 0 s0;cnot 0 1" gives each gate's name, its wires and its slot. A slot is one of each sample's
`angles` (a) or one of the `shared` angles (s). Unlike a list of tuples, a text can be stored in an exported program.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

MAX_QUBITS = 28  # one ket then takes 2 GiB
X, Y, Z = 0, 1, 2
SAMPLE, SHARED, FIXED = 0, 1, 2  # where an angle comes from


class Rotation(NamedTuple):
    """exp(−i t P / 2), where P is the Pauli matrix of the axis."""

    axis: int
    source: int
    slot: int  # a fixed angle is slot · π / 4


class Gate(NamedTuple):
    """One of "cnot", "swap", "cz" and "rzz", a "controlled" rotation, or a "run" of rotations of one wire."""

    kind: str
    wires: tuple[int, ...]
    rotations: tuple[Rotation, ...] = ()  # in the order in which they act


class Definition(NamedTuple):
    kind: str
    wires: int
    axis: int | None = None  # of the rotation by the gate's own angle
    fixed: tuple[Rotation, ...] = ()
    phase: int = 0  # the gate is exp(i · phase · π / 8) times its rotations


DEFINITIONS = {
    "h": Definition("run", 1, fixed=(Rotation(Z, FIXED, 4), Rotation(Y, FIXED, 2)), phase=4),
    "x": Definition("run", 1, fixed=(Rotation(X, FIXED, 4),), phase=4),
    "y": Definition("run", 1, fixed=(Rotation(Y, FIXED, 4),), phase=4),
    "z": Definition("run", 1, fixed=(Rotation(Z, FIXED, 4),), phase=4),
    "s": Definition("run", 1, fixed=(Rotation(Z, FIXED, 2),), phase=2),
    "t": Definition("run", 1, fixed=(Rotation(Z, FIXED, 1),), phase=1),
    "cnot": Definition("cnot", 2),
    "cz": Definition("cz", 2),
    "swap": Definition("swap", 2),
    "rx": Definition("run", 1, X),
    "ry": Definition("run", 1, Y),
    "rz": Definition("run", 1, Z),
    "crx": Definition("controlled", 2, X),
    "cry": Definition("controlled", 2, Y),
    "crz": Definition("controlled", 2, Z),
    "rzz": Definition("rzz", 2, Z),
}
_ROOT_HALF, _COS, _SIN = 0.5**0.5, 0.9238795325112867, 0.3826834323650898
_QUADRANT = (1, complex(_COS, _SIN), complex(_ROOT_HALF, _ROOT_HALF), complex(_SIN, _COS))
# exp(i k π / 8), with the exact zeros that `cmath.exp` would miss.
PHASES = tuple([complex(turn * phase) for turn in (1, 1j, -1, -1j) for phase in _QUADRANT])


def qubits_of(dim: int) -> int | None:
    """The n with 2ⁿ = dim, if there is one. Comparing fixes a traced size, and leaves n a plain number."""
    if type(dim) is int and not torch.compiler.is_compiling():
        return dim.bit_length() - 1 if dim.bit_count() == 1 else None
    for qubits in range(63):
        if dim == 1 << qubits:
            return qubits
    return None


def spell(name: str, wires: Iterable[int], source: int | None = None, slot: int = 0) -> str:
    """The text of one gate. Semicolons join these."""
    return " ".join([name, *map(str, wires), *([] if source is None else [f"{'as'[source]}{slot}"])])


def parse(text: str) -> tuple[list[Gate], int]:
    """The gates of a text, and the index into `PHASES` of the global phase that their rotations leave out."""
    gates, phase = [], 0
    for gate in text.split(";") if text else ():
        try:
            name, *words = gate.split()
            kind, count, axis, rotations, own_phase = DEFINITIONS[name]
            if axis is not None:
                slot = words.pop()
                rotations = (Rotation(axis, "as".index(slot[0]), int(slot[1:])),)
            wires = tuple(map(int, words))
            valid = len(set(wires)) == len(wires) == count and "-" not in gate
        except (KeyError, IndexError, ValueError):
            valid = False
        if not valid:
            raise ValueError(f"qlayers::circuit needs gates as `functional.circuit` writes them, got {gate!r}")
        gates.append(Gate(kind, wires, rotations))
        phase += own_phase
    return gates, phase % len(PHASES)


def join_runs(gates: Iterable[Gate]) -> list[Gate]:
    """Join the one-qubit gates of a wire that no two-qubit gate separates. A run takes the place of its first gate."""
    joined: list[tuple[Gate, list[Rotation]]] = []
    open_runs: dict[int, list[Rotation]] = {}
    for gate in gates:
        if gate.kind == "run" and gate.wires[0] in open_runs:
            open_runs[gate.wires[0]] += gate.rotations
            continue
        joined.append((gate, list(gate.rotations)))
        for wire in gate.wires:
            open_runs.pop(wire, None)
        if gate.kind == "run":
            open_runs[gate.wires[0]] = joined[-1][1]
    return [gate._replace(rotations=tuple(rotations)) for gate, rotations in joined]


def sample_qubits(dim: int) -> int:
    """The qubits of a sample near this size. Thirteen are enough for several blocks in every kernel."""
    return min(max(dim.bit_length() - 1, 1), 13)


def sample_circuit(qubits: int, slots: int, shared_slots: int) -> str:
    """Every gate on every wire, with the slots in turn, for the checks of a kernel."""
    angles = [(SAMPLE, slot) for slot in range(slots)] + [(SHARED, slot) for slot in range(shared_slots)]
    names = "ry", "h", "crx", "rz", "t", "cnot", "rx", "s", "cz", "y", "cry", "swap", "z", "rzz", "x", "crz"
    gates, count = [], 0
    for turn in range(max(2 * len(names), 4 * qubits)):
        name = "ry" if turn < qubits - 1 else names[turn % len(names)]
        definition, wire = DEFINITIONS[name], turn % qubits if turn < qubits - 1 else (turn + turn // 3) % qubits
        wires = (wire, (wire + 1 + turn % max(qubits - 1, 1)) % qubits)[: definition.wires]
        if definition.wires > qubits:
            continue
        if definition.axis is None:
            gates.append(spell(name, wires))
        elif angles:
            gates.append(spell(name, wires, *angles[(count // 2, -1 - count // 2)[count % 2] % len(angles)]))
            count += 1
    return ";".join(gates)
