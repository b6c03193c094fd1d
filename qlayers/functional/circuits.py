"""Parametrised circuits of qubits, and their readout."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qlayers import _torch
from qlayers.functional.kets import unit
from qlayers.functional.measuring import expectation
from qlayers.functional.subsystems import partial_trace
from qlayers.ops.circuit.gates import DEFINITIONS, MAX_QUBITS, SAMPLE, SHARED, qubits_of, spell
from qlayers.planning.circuits import read_qubits, simulate
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast, certain, expand, is_readable
from qlayers.states import DensityMatrix, EntangledState, ProductState, Pure, State
from qlayers.states.pure import widened

Gates = Sequence[tuple[str, Sequence[int]] | tuple[str, Sequence[int], int]]
Layout = tuple[tuple[int, int], ...]  # for each tensor of angles, its number of slots and its source
_PAULIS = {"x": [[0, 1], [1, 0]], "y": [[0, -1j], [1j, 0]], "z": [[1, 0], [0, -1]]}
_GROUP = 4  # qubits of a density matrix that are read together


def checked_qubits(name: str, qubits: object) -> int:
    count = checks.size(name, qubits)
    if count > MAX_QUBITS:
        raise ValueError(f"{name} must be at most {MAX_QUBITS}, got {count}; each further qubit doubles a ket's size")
    return count


def _qubits_in(name: str, dim: int) -> int:
    qubits = qubits_of(dim)
    if qubits is None:
        raise ValueError(f"{name} must hold qubits, so its dimension must be a power of two, got {dim}")
    return qubits


def _checked_gate(gate: Any, label: str, slots: int, qubits: int | None) -> tuple[str, list[int], int | None]:
    if not (isinstance(gate, (tuple, list)) and len(gate) in (2, 3) and isinstance(gate[1], (tuple, list))):
        raise TypeError(f"{label} must be (name, wires) or (name, wires, slot), where wires is a tuple such as (0,)")
    name = gate[0]
    if not isinstance(name, str) or name not in DEFINITIONS:
        raise ValueError(f"{label} is unknown; the gates are {', '.join(DEFINITIONS)}")
    definition = DEFINITIONS[name]
    wires = [checks.integer(f"each wire of {label}", wire) for wire in gate[1]]
    if len(wires) != definition.wires:
        raise ValueError(f"{label} must have {definition.wires} wire{'s' * (definition.wires > 1)}")
    if len(set(wires)) < len(wires):
        raise ValueError(f"{label} repeats a wire; its two wires must differ")
    if min(wires) < 0 or max(wires) >= (MAX_QUBITS if qubits is None else qubits):
        count = f"at most {MAX_QUBITS}" if qubits is None else qubits
        raise ValueError(f"{label} has a wire out of range; wires count from 0, and the circuit has {count} qubits")
    if (len(gate) == 3) != (definition.axis is not None):
        raise ValueError(f"{label} {'takes no slot' if len(gate) == 3 else 'needs a slot, the place of its angle'}")
    slot = checks.integer(f"the slot of {label}", gate[2]) if len(gate) == 3 else None
    if slot is not None and not 0 <= slot < slots:
        raise ValueError(f"{label} has a slot out of range; slots count from 0, and the angles have {slots} in all")
    return name, wires, slot


@functools.lru_cache(256)
def _write(gates: tuple[Any, ...], layout: Layout, qubits: int | None) -> tuple[str, int]:
    counters = {SAMPLE: itertools.count(), SHARED: itertools.count()}
    places = [(source, next(counters[source])) for count, source in layout for _ in range(count)]
    words, highest = [], -1
    for position, gate in enumerate(gates):
        name, wires, slot = _checked_gate(gate, f"gates[{position}] = {gate!r}", len(places), qubits)
        words.append(spell(name, wires, *(() if slot is None else places[slot])))
        highest = max(highest, *wires)
    return ";".join(words), highest + 1 if qubits is None else qubits


def _frozen(value: Any) -> Any:
    """Lists as tuples, which can be a key. While tracing, this also fixes each number that would be symbolic."""
    if isinstance(value, (tuple, list, range)):
        return tuple([_frozen(item) for item in value])
    return operator.index(value) if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) else value


@_torch.run_while_tracing
def text_of(gates: Gates, layout: Layout, qubits: int | None) -> tuple[str, int]:
    """Check the gates, and give their text and the number of qubits. A list that was seen lately is only looked up."""
    for as_key in (tuple, _frozen):
        try:
            return _write(as_key(gates), layout, qubits)
        except TypeError:  # a gate holds something that cannot be hashed, such as a list, or it is wrong
            continue
    return _write.__wrapped__(_frozen(gates), layout, qubits)


def _joined(tensors: list[Tensor]) -> Tensor | None:
    return None if not tensors else tensors[0] if len(tensors) == 1 else torch.cat(tensors, -1)


def circuit(gates: Gates, *angles: Tensor, start: Pure | None = None, num_qubits: int | None = None) -> Tensor:
    """Run a list of gates on a batch of kets, as one fused operation. The conventions are PennyLane's.

    Wire 0 is the most significant bit, RY(t) = exp(−i t Y / 2), and `rzz` is exp(−i t Z⊗Z / 2). The backward pass runs
    the circuit in reverse, so its memory does not grow with the number of gates.

    Args:
        gates: `(name, wires)` for `h x y z s t cnot cz swap`, and `(name, wires, slot)` for
            `rx ry rz crx cry crz rzz`. `wires` is a tuple, with the control first.
        angles: real tensors `[..., P]`, in radians. Their batch axes broadcast, so some may be each sample's and some
            shared. Slots count through their last axes in turn, and may repeat.
        start: pure states `[..., 2ⁿ]` of any length. By default the circuit starts from |0…0⟩.
        num_qubits: n, at most 28. By default it is that of `start`, or else the highest wire plus one.

    Returns:
        Complex unit kets `[..., 2ⁿ]`.

    Example:
        >>> gates = [("ry", (0,), 0), ("cnot", (0, 1))]
        >>> circuit(gates, torch.tensor([[0.0], [torch.pi / 2]])).real
        tensor([[1.0000, 0.0000, 0.0000, 0.0000],
                [0.7071, 0.0000, 0.0000, 0.7071]])
    """
    if not angles and start is None:
        angles = (torch.empty(0),)  # which gives the default device, before `entry` sets that aside
    return _circuit(gates, angles, start, num_qubits)


@entry
def _circuit(gates: Gates, angles: Sequence[Tensor], start: Pure | None, num_qubits: int | None) -> Tensor:
    if not isinstance(gates, (tuple, list)):
        if isinstance(gates, (str, Tensor)) or not isinstance(gates, Sequence):
            raise TypeError(f"gates must be a list of gates such as ('h', (0,)), got {type(gates).__name__}")
        gates = list(gates)
    qubits = None if num_qubits is None else checked_qubits("num_qubits", num_qubits)
    batches = [checks.numbers("angles", values, "[..., P]", 1, real=True).shape[:-1] for values in angles]
    for values in angles[1:]:
        checks.compatible("a tensor of angles", values, "the first", angles[0])
    if start is not None:
        start, qubits = _checked_start(start, qubits)
        batches.append(start.shape[:-1])
        if angles:
            checks.compatible("start", start, "angles", angles[0])
    batch = broadcast("the angles and the start", *batches) if batches else ()

    tensors: tuple[list[Tensor], list[Tensor]] = [], []
    layout = []
    for values in angles:
        shape, values = values.shape, widened(values)
        if len(shape) == 1:
            source = SHARED
        elif len(shape) == len(batch) + 1 and certain(shape[:-1] == batch):
            source = SAMPLE
        elif certain(values.numel() == shape[-1]) and not all([certain(size == 1) for size in batch]):
            source, values = SHARED, values.flatten()
        else:
            source, values = SAMPLE, expand(values, batch, 1)
        tensors[source].append(values)
        layout.append((shape[-1], source))
    if is_compiling():
        text, qubits = text_of(_frozen(gates), _frozen(layout), _frozen(qubits))
    else:
        text, qubits = text_of(gates, tuple(layout), qubits)
    if start is not None and (start.ndim != len(batch) + 1 or not certain(start.shape[:-1] == batch)):
        start = expand(start, batch, 1)
    return simulate(text, qubits, _joined(tensors[SAMPLE]), _joined(tensors[SHARED]), start)


def _checked_start(start: Pure, qubits: int | None) -> tuple[Tensor, int]:
    """The start as unit kets, and its number of qubits."""
    if isinstance(start, DensityMatrix):
        raise TypeError("start must be a pure state; to run a circuit on a mixture, run it on the kets and mix after")
    if isinstance(start, (ProductState, EntangledState)):
        own = sum([_qubits_in("each factor of start", dim) for dim in start.dims])
    else:
        own = _qubits_in("start", checks.kets("start", start, "[..., 2ⁿ]", 1).shape[-1])
    if qubits not in (None, checked_qubits("the number of qubits in start", own)):
        raise ValueError(f"num_qubits is {qubits} but start has {own} qubits; leave num_qubits out")
    return unit(start), own


def checked_paulis(paulis: object) -> str:
    if not isinstance(paulis, str):
        raise TypeError(f"paulis must be a string such as 'z' or 'xyz', got {type(paulis).__name__}")
    if not paulis or paulis.strip("xyz"):
        raise ValueError(f"paulis must be one or more of the letters x, y and z, got {paulis!r}")
    return paulis


def _read_kets(kets: Tensor, paulis: str) -> Tensor:
    kets, qubits = widened(kets), _qubits_in("state", kets.shape[-1])
    letters = paulis if len(paulis) == 1 else "".join(dict.fromkeys(paulis))
    values = read_qubits(kets, letters)
    if letters == paulis:
        return values
    return torch.cat([values.narrow(-1, qubits * letters.index(letter), qubits) for letter in paulis], -1)


def _read_product(state: ProductState, paulis: str) -> Tensor:
    """Each factor by itself, with neighbours of one size in one call. A factor of zero makes the whole state zero."""
    runs: list[list[Tensor]] = []
    for factor in state[...].factors:  # indexing gives all the factors the same batch axes
        if runs and runs[-1][0].shape[-1] == factor.shape[-1]:
            runs[-1].append(factor)
        else:
            runs.append([factor])
    values, zero = [], []
    for factors in [torch.stack(factors, -2) for factors in runs]:
        found = _read_kets(factors, paulis).unflatten(-1, (len(paulis), _qubits_in("state", factors.shape[-1])))
        values.append(found.transpose(-3, -2).flatten(-2))
        zero.append(factors.detach().abs().amax(-1) < torch.finfo(found.dtype).tiny)
    return torch.where(torch.cat(zero, -1).any(-1, keepdim=True), 0, torch.cat(values, -1).flatten(-2))


def _observables(qubits: int, paulis: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each letter's matrix on each of a few qubits, `[len(paulis) · qubits, 2^qubits, 2^qubits]`."""
    matrices = torch.tensor([_PAULIS[letter] for letter in paulis], dtype=dtype, device=device)
    eyes = [torch.eye(2**count, dtype=dtype, device=device) for count in range(qubits)]
    placed = [
        eyes[wire][:, None, None, :, None, None] * matrices[:, None, :, None, None, :, None] * rest[:, None, None, :]
        for wire, rest in enumerate(eyes[::-1])
    ]
    return torch.stack([x.reshape(len(paulis), 2**qubits, 2**qubits) for x in placed], 1).flatten(0, 1)


_lasting_observables = functools.lru_cache(64)(torch.inference_mode(False)(_observables))


def _read_matrices(state: DensityMatrix, paulis: str) -> Tensor:
    qubits = _qubits_in("state", state.shape[-1])
    if not qubits:
        return state.trace().unsqueeze(-1)[..., :0]
    groups = [min(_GROUP, qubits - first) for first in range(0, qubits, _GROUP)]
    values, make = [], _lasting_observables if is_readable(state._held) else _observables
    for position, count in enumerate(groups):
        part = state if len(groups) == 1 else partial_trace(state, [2**size for size in groups], [position])
        values.append(expectation(part, make(count, paulis, state.dtype, state.device)))
    if len(values) == 1:
        return values[0]
    return torch.cat([x.unflatten(-1, (len(paulis), -1)) for x in values], -1).flatten(-2)


@entry
def pauli_expectations(state: State, paulis: str = "z") -> Tensor:
    """Read tr(ρ P_q) for each qubit q, where P_q is a Pauli matrix on that qubit. Wire 0 is the most significant bit.

    A product state is read factor by factor, and is never written out.

    Args:
        state: a pure state `[..., 2ⁿ]` of any length, or a `DensityMatrix` `[..., 2ⁿ, 2ⁿ]`.
        paulis: the letters to read, from "x", "y" and "z".

    Returns:
        Real `[..., len(paulis) · n]`: each qubit's value for the first letter, then for the next.

    Example:
        >>> plus_and_one = torch.tensor([0.0, 1.0, 0.0, 1.0])
        >>> pauli_expectations(plus_and_one, "xz")
        tensor([ 1.0000,  0.0000,  0.0000, -1.0000])
    """
    paulis = checked_paulis(paulis)
    if isinstance(state, DensityMatrix):
        return _read_matrices(state, paulis)
    if isinstance(state, ProductState):
        return _read_product(state, paulis)
    if isinstance(state, EntangledState):
        return _read_kets(state.to_dense(), paulis)
    return _read_kets(checks.kets("state", state, "[..., 2ⁿ]", 1), paulis)
