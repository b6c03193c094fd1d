"""Compile a list of gates into the stages and steps that the C++ and Triton kernels run.

An index of the ket is a vector of bits, and XOR adds two of them. Three ideas follow from that.

- CNOT and SWAP move no data. They only change the frame: how a qubit's value is read off an index, and which index
  has that qubit flipped. The frame is worked out backwards from the end, so the result lies in the usual order.
- From |0…0⟩, only the indices that are sums of the flips so far can hold an amplitude. The bits that number those
  indices are called live. The first layer of gates thus costs about as much as two gates.
- The indices that differ by the flips of some consecutive steps make a block, which those steps never leave. Such
  steps are a stage. A kernel loads a block once, runs the whole stage on it, and stores it.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qlayers.ops.circuit.gates import Gate, Rotation, X, Z, join_runs, parse

GENERAL, SIGN = 3, 4  # the kinds of step besides a rotation about X, Y or Z: any rotation, and the matrix Z itself


class Step(NamedTuple):
    """A one-qubit gate. Its masks apply to a stage's index, which has the place in the block and then the block."""

    kind: int
    flip: int  # index ^ flip has the qubit flipped; zero for a diagonal gate
    value: int  # the parity of index & value is the qubit's value
    control: int  # the same for the control qubit; zero if there is none
    rotations: tuple[Rotation, ...]
    live: int = 0  # the bits of a block that are live after the step


class Stage(NamedTuple):
    steps: tuple[Step, ...]
    basis: tuple[int, ...]  # for each bit of the stage's index, the bits that it flips in the ket's index
    live: int  # the bits of a block that are live before the stage


class Schedule(NamedTuple):
    stages: tuple[Stage, ...]
    start_basis: tuple[int, ...]  # the first stage's basis within the start's own order
    block_bits: int
    phase: int  # an index into `PHASES`, by which the start is multiplied


def _parity(bits: int) -> int:
    return bits.bit_count() & 1


def _combine(basis: Sequence[int], coordinates: int) -> int:
    return functools.reduce(operator.xor, [x for bit, x in enumerate(basis) if coordinates >> bit & 1], 0)


def _pull_back(basis: Sequence[int], mask: int) -> int:
    """The mask that gives on coordinates the parity that `mask` gives on their combination."""
    return sum([_parity(vector & mask) << bit for bit, vector in enumerate(basis)])


class _Span:
    """The sums of some vectors of bits, with a basis in which no two vectors have the same highest bit."""

    def __init__(self, low_bits: int) -> None:
        self.basis = [1 << bit for bit in range(low_bits)]
        self._places = {bit + 1: bit for bit in range(low_bits)}  # by bit length

    def split(self, vector: int) -> tuple[int, int]:
        """The coordinates of a part that lies in the span, and the rest, which is zero if all of it does."""
        coordinates = 0
        while (place := self._places.get(vector.bit_length())) is not None:
            vector, coordinates = vector ^ self.basis[place], coordinates ^ 1 << place
        return coordinates, vector

    def add(self, vector: int) -> None:
        if rest := self.split(vector)[1]:
            self._places[rest.bit_length()] = len(self.basis)
            self.basis.append(rest)


class _Frame:
    def __init__(self, qubits: int) -> None:
        self.flips = [1 << (qubits - 1 - wire) for wire in range(qubits)]
        self.values = self.flips.copy()

    def follow(self, gate: Gate) -> None:
        """Both permutations are their own inverses, so this also undoes one."""
        if gate.kind == "cnot":
            control, target = gate.wires
            self.values[target] ^= self.values[control]
            self.flips[control] ^= self.flips[target]
        elif gate.kind == "swap":
            first, second = gate.wires
            for masks in (self.flips, self.values):
                masks[first], masks[second] = masks[second], masks[first]

    def steps(self, gates: Sequence[Gate]) -> Iterator[Step]:
        """With masks for the ket's own index."""
        for gate in gates:
            first, last = self.values[gate.wires[0]], self.values[gate.wires[-1]]
            if gate.kind == "cz":
                yield Step(SIGN, 0, last, first, ())
            elif gate.kind == "rzz":
                yield Step(Z, 0, first ^ last, 0, gate.rotations)
            elif gate.kind in ("run", "controlled"):
                axes = {rotation.axis for rotation in gate.rotations}
                kind = axes.pop() if len(axes) == 1 else GENERAL
                flip = 0 if kind == Z else self.flips[gate.wires[-1]]
                yield Step(kind, flip, last, first if gate.kind == "controlled" else 0, gate.rotations)
            else:
                self.follow(gate)


def _stage(steps: Sequence[Step], live: _Span, block_bits: int, low_bits: int) -> Stage:
    """Make a stage of steps whose flips fit in a block, and add those flips to the live span.

    The block is chosen in the coordinates of the live span, where each flip that is new is the next higher bit. With
    its basis sorted, the part of a block that is live is then always at its beginning. The basis is made of the flips
    themselves, so most steps leave the low bits alone, and the C++ kernel need not shuffle the lanes of its vectors.
    """
    before, block, flips, sizes = len(live.basis), _Span(low_bits), [], []
    for step in steps:
        live.add(step.flip)
        flips.append(live.split(step.flip)[0])
        sizes.append(len(live.basis))
        block.add(flips[-1])
    after = len(live.basis)
    for bit in range(after):
        if len(block.basis) < block_bits:
            block.add(1 << bit)
    inner, ordered = sorted(block.basis), _Span(low_bits)
    for vector in inner:
        ordered.add(vector)
    outer = [1 << bit for bit in range(after) if bit + 1 not in [vector.bit_length() for vector in inner]]
    basis = tuple([_combine(live.basis, vector) for vector in (*ordered.basis, *outer)])
    local = [
        step._replace(
            flip=ordered.split(flip)[0],
            value=_pull_back(basis, step.value),
            # A control that is not yet live must not be taken for none, so it gets a bit that no index has.
            control=step.control and _pull_back(basis, step.control) | 1 << len(basis),
            live=block_bits - (after - size),
        )
        for step, flip, size in zip(steps, flips, sizes, strict=True)
    ]
    return Stage(tuple(local), basis, block_bits - (after - before))


def _groups(steps: Sequence[Step], block_bits: int, low_bits: int) -> list[list[Step]]:
    """Cut the steps into stages, wherever a flip no longer fits in the block."""
    groups: list[list[Step]] = [[]]
    block = _Span(low_bits)
    for step in steps:
        if len(block.basis) == block_bits and block.split(step.flip)[1]:
            groups.append([])
            block = _Span(low_bits)
        block.add(step.flip)
        groups[-1].append(step)
    return groups


def schedule(text: str, qubits: int, has_start: bool, block_bits: int, low_bits: int) -> Schedule:
    """Compile gates for blocks of 2^block_bits amplitudes, of which each 2^low_bits are neighbours in memory."""
    block_bits, low_bits = min(block_bits, qubits), min(low_bits, qubits)
    gates, phase = parse(text)
    gates, frame = join_runs(gates), _Frame(qubits)
    for gate in reversed(gates):
        frame.follow(gate)
    start_masks = frame.values[::-1]
    steps = list(frame.steps(gates))

    # Steps that do nothing make the remaining bits live, so that the last stage writes the whole ket.
    live, reached = [_Span(qubits if has_start else low_bits) for _ in range(2)]
    for step in steps:
        reached.add(step.flip)
    for bit in frame.flips:
        if reached.split(bit)[1]:
            reached.add(bit)
            steps.append(Step(X, bit, bit, 0, ()))

    groups = _groups(steps, block_bits, low_bits)
    stages = tuple([_stage(group, live, block_bits, low_bits) for group in groups])
    start_basis = tuple([_pull_back(start_masks, vector) for vector in stages[0].basis])
    return Schedule(stages, start_basis, block_bits, phase)
