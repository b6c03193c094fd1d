"""A circuit in plain torch, in few and large calls.

The gates are sorted into moments. One-qubit gates are applied as Kronecker products of a few wires each, or make up a
product state if they come first. All the CNOTs and SWAPs of a moment are one gather, and its diagonal gates one phase.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.ops.circuit import gates as G
from qlayers.ops.circuit.gates import FIXED, SAMPLE, SHARED, Gate, Rotation
from qlayers.runtime.tensors import contract, kron

_ONE_QUBIT, _PERMUTATION, _DIAGONAL = 0, 1, 2
_MOMENT_OF = {"run": _ONE_QUBIT, "cnot": _PERMUTATION, "swap": _PERMUTATION}
_SIGNS = "-+-+", "-++-", "--++"  # in the products of i, j and k with a quaternion
_FIXED_WAVES = tuple([number for turn in G.PHASES for number in (turn.real, turn.imag, -turn.imag)])
_BLOCK = 4  # wires in one Kronecker product
# The fixed rotation that turns the Z axis into another, and its inverse.
_TURNS = {
    G.X: (Rotation(G.Y, FIXED, 2), Rotation(G.Y, FIXED, 14)),
    G.Y: (Rotation(G.X, FIXED, 14), Rotation(G.X, FIXED, 2)),
}


def _with_diagonal_controls(gates: list[Gate]) -> Iterator[Gate]:
    for gate in gates:
        if gate.kind != "controlled" or gate.rotations[0].axis == G.Z:
            yield gate
            continue
        there, back = _TURNS[gate.rotations[0].axis]
        yield from (Gate("run", gate.wires[1:], (back,)), gate, Gate("run", gate.wires[1:], (there,)))


def _sorted_into_moments(gates: list[Gate], qubits: int) -> list[tuple[int, list[Gate]]]:
    """The three kinds of moment take turns, and each gate joins the earliest one that it can."""
    latest, moments = [0] * qubits, dict[int, list[Gate]]()
    for gate in gates:
        time = max([latest[wire] for wire in gate.wires])
        time += (_MOMENT_OF.get(gate.kind, _DIAGONAL) - time) % 3
        moments.setdefault(time, []).append(gate)
        for wire in gate.wires:
            latest[wire] = time
    return [(time % 3, moments[time]) for time in sorted(moments)]


def _preimages(gates: list[Gate], qubits: int) -> tuple[int, ...]:
    """For each wire, the index that the gates send to the index with only that wire's bit."""
    images = [1 << (qubits - 1 - wire) for wire in range(qubits)]
    for gate in gates:
        first, second = gate.wires
        if gate.kind == "swap":
            images[first], images[second] = images[second], images[first]
        else:
            images[first] ^= images[second]
    return tuple(images)


def _column(rotations: Sequence[Rotation]) -> tuple[Any, ...]:
    """One rotation of each run: whose angles it has, and for each component of each quaternion three places.

    The new component is a cosine times the old one, plus a signed sine times a partner.
    """
    cosines, sines, partners = [], [], []
    for run, (axis, source, slot) in enumerate(rotations):
        entry = 3 * (slot + len(G.PHASES) * (source == SHARED))
        cosines += [entry] * 4
        sines += [entry + 1 + (sign == "-") for sign in _SIGNS[axis]]
        partners += [4 * run + (component ^ axis + 1) for component in range(4)]
    return rotations[0].source == SAMPLE, tuple(cosines), tuple(sines), tuple(partners)


@functools.lru_cache(256)
def _compile(text: str, qubits: int) -> tuple[Any, ...]:
    """The global phase, the runs grouped by which of their angles are a sample's own, and the moments.

    All is in plain tuples, which torch.compile takes as constants.
    """
    gates, phase = G.parse(text)
    groups: dict[tuple[bool, ...], list[tuple[Rotation, ...]]] = {}
    moments: list[tuple[int, Any]] = []
    for kind, members in _sorted_into_moments(G.join_runs(_with_diagonal_controls(gates)), qubits):
        if kind == _ONE_QUBIT:
            places: list[tuple[int, int] | None] = [None] * qubits
            for gate in members:
                form = tuple([rotation.source == SAMPLE for rotation in gate.rotations])
                groups.setdefault(form, []).append(gate.rotations)
                places[gate.wires[0]] = list(groups).index(form), len(groups[form]) - 1
            moments.append((kind, tuple(places)))
        elif kind == _PERMUTATION:
            moments.append((kind, _preimages(members, qubits)))
        else:
            terms = [(x.kind, *x.wires, *(x.rotations[0][1:] if x.rotations else (FIXED, 0))) for x in members]
            moments.append((kind, tuple(terms)))
    runs = tuple([tuple(map(_column, zip(*group, strict=True))) for group in groups.values()])
    return phase, runs, tuple(moments)


@_torch.run_while_tracing
def _compiled(text: str, qubits: int) -> tuple[Any, ...]:
    return _compile(text, qubits)


def bit_table(wires: int, like: Tensor) -> Tensor:
    """Each wire's value in each index, `[wires, 2^wires]`, in the real dtype of `like`."""
    rows = [[float(index >> (wires - 1 - wire) & 1) for index in range(2**wires)] for wire in range(wires)]
    return torch.tensor(rows, dtype=like.real.dtype, device=like.device).reshape(wires, 2**wires)


def _pick(values: Tensor, slots: Sequence[int]) -> Tensor:
    return values.index_select(-1, torch.tensor(slots, device=values.device))


def _waves(angles: Tensor) -> Tensor:
    """cos, sin and −sin of half of each angle in turn, `[..., 3P]`."""
    halves = angles / 2
    sines = halves.sin()
    return torch.stack([halves.cos(), sines, -sines], -1).flatten(-2)


def _matrices(columns: Any, own: Any, common: Tensor) -> Tensor:
    """The gates `[..., R, 2, 2]` of R runs, from quaternions that lie side by side and are turned all at once."""
    count = len(columns[0][1]) // 4
    found = torch.tensor([1, 0, 0, 0] * count, dtype=common.dtype, device=common.device)
    for is_own, cosines, sines, partners in columns:
        table = own if is_own else common
        found = _pick(table, cosines) * found + _pick(table, sines) * _pick(found, partners)
    # [[w − iz, −y − ix], [y − ix, w + iz]]
    signs = torch.tensor([1, -1, -1, -1, 1, -1, 1, 1], dtype=found.dtype, device=found.device)
    entries = _pick(found.unflatten(-1, (count, 4)), (0, 3, 2, 1, 2, 1, 0, 3)) * signs
    return torch.view_as_complex(entries.unflatten(-1, (2, 2, 2)))


def _product_state(kets: Sequence[Tensor]) -> Tensor:
    """By halves, so that only the last product is large."""
    middle = len(kets) // 2
    return kron(_product_state(kets[:middle]), _product_state(kets[middle:])) if middle else kets[0]


def _kron_of_matrices(matrices: Sequence[Tensor]) -> Tensor:
    middle = len(matrices) // 2
    if not middle:
        return matrices[0]
    first, second = _kron_of_matrices(matrices[:middle]), _kron_of_matrices(matrices[middle:])
    return (first[..., :, None, :, None] * second[..., None, :, None, :]).flatten(-2).flatten(-3, -2)


def _apply_one_qubit_gates(kets: Tensor, matrices: Sequence[Tensor | None], eye: Tensor) -> Tensor:
    qubits, first = len(matrices), 0
    # Where each sample has its own gates, their product should be no larger than its ket.
    each = any([matrix is not None and matrix.ndim > 2 for matrix in matrices])
    most = max(min(_BLOCK, qubits // 2), 1) if each else _BLOCK
    while first < qubits:
        if matrices[first] is None:
            first += 1
            continue
        end = max([wire for wire in range(first, min(first + most, qubits)) if matrices[wire] is not None]) + 1
        block = _kron_of_matrices([eye if matrix is None else matrix for matrix in matrices[first:end]])
        parts = kets.unflatten(-1, (2**first, 2 ** (end - first), 2 ** (qubits - end)))
        kets, first = contract("...ij,...ljr->...lir", block, parts).flatten(-3), end
    return kets


def _permute(kets: Tensor, preimages: Sequence[int]) -> Tensor:
    halves = []
    for half in (preimages[: len(preimages) // 2], preimages[len(preimages) // 2 :]):
        indices = [0]
        for image in half[::-1]:
            indices = indices + [index ^ image for index in indices]
        halves.append(torch.tensor(indices, device=kets.device))
    return kets.gather(-1, (halves[0][:, None] ^ halves[1]).flatten().expand(kets.shape))


def _phases(terms: Any, qubits: int, angles: Sequence[Any], like: Tensor) -> Tensor:
    """The diagonal `[..., D]` of some diagonal gates.

    Its exponent is a quadratic form in the wires' values. That is summed as a product of two small tables, one for
    each half of the wires, in which a wire of the other half has the value one.
    """
    middle, exponent, signs = qubits // 2, None, None
    high, low = bit_table(middle, like), bit_table(qubits - middle, like)
    for source in (SAMPLE, SHARED, FIXED):
        chosen = [term for term in terms if term[3] == source]
        if not chosen:
            continue
        tables = []
        for bits, offset in ((high, 0), (low, middle)):
            # Rows: each wire's value, then each wire's Z, and then the ones of a wire that lies in the other half.
            count, rows = bits.shape[0], torch.cat([bits, 1 - 2 * bits, bits.new_ones(1, bits.shape[1])]).T
            places: list[list[int]] = [[], []]
            for kind, *wires, _, _ in chosen:
                for side, is_z in enumerate((kind == "rzz", kind != "cz")):
                    wire = wires[side] - offset
                    places[side].append(wire + count * is_z if 0 <= wire < count else 2 * count)
            tables.append(_pick(rows, places[0]) * _pick(rows, places[1]))
        if source == FIXED:
            signs = 1 - 2 * (contract("hk,lk->hl", *tables).flatten() % 2)
            continue
        half = _pick(angles[source], [term[4] for term in chosen]) / -2
        # Whole turns go first, with 2π in two parts, or their rounding would swamp the sum.
        turns = (half.detach() / math.tau).round()
        half = half - turns * 6.28125 - turns * (math.tau - 6.28125)
        part = contract("...hk,lk->...hl", half.unsqueeze(-2) * tables[0], tables[1]).flatten(-2)
        exponent = part if exponent is None else exponent + part
    if exponent is None:
        assert signs is not None
        return signs
    phases = torch.complex(exponent.cos(), exponent.sin())
    return phases if signs is None else phases * signs


def formula(template: Tensor, angles: Tensor | None, shared: Tensor | None, start: Tensor | None, gates: str) -> Tensor:
    qubits = G.qubits_of(template.shape[-1])
    assert qubits is not None
    phase, runs, moments = _compiled(gates, qubits)
    eye = torch.eye(2, dtype=template.dtype, device=template.device)
    fixed = torch.tensor(_FIXED_WAVES, dtype=eye.real.dtype, device=template.device)
    own, common = (
        None if angles is None else _waves(angles),
        fixed if shared is None else torch.cat([fixed, _waves(shared)]),
    )
    groups = [_matrices(columns, own, common).unbind(-3) for columns in runs]

    def matrices(places: Any) -> list[Tensor | None]:
        return [None if place is None else groups[place[0]][place[1]] for place in places]

    if start is None:
        first: list[Tensor | None] = [None] * qubits
        if moments and moments[0][0] == _ONE_QUBIT:
            first, moments = matrices(moments[0][1]), moments[1:]
        factor = torch.tensor([G.PHASES[phase]], dtype=eye.dtype, device=eye.device)
        kets = _product_state([factor, *[(eye if matrix is None else matrix)[..., 0] for matrix in first]])
    else:
        kets = start * G.PHASES[phase] if phase or not moments else start
    for kind, content in moments:
        if kind == _ONE_QUBIT:
            kets = _apply_one_qubit_gates(kets, matrices(content), eye)
        elif kind == _PERMUTATION:
            kets = _permute(kets, content)
        else:
            kets = kets * _phases(content, qubits, (angles, shared), eye)
    # Angles that no gate reads still give the result their batch axes, and get a gradient of zero.
    for letter, values in (("a", angles), ("s", shared)):
        if values is not None and not any([f" {letter}{digit}" in gates for digit in "0123456789"]):
            kets = kets + values[..., :0].sum(-1, keepdim=True)
    return kets + template.sum() if template.requires_grad else kets  # a check asks for every operand's gradient
