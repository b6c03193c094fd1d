"""A learned circuit of qubits, and the readout of its qubits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qlayers.functional.circuits import checked_paulis, checked_qubits, pauli_expectations
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import Device
from qlayers.layers.read_only import value_of
from qlayers.ops.circuit.gates import SAMPLE, SHARED, spell
from qlayers.planning.circuits import simulate
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.states import State
from qlayers.states.pure import widened


def _checked_ranges(ranges: Sequence[int] | None, qubits: int, layers: int) -> tuple[int, ...]:
    if ranges is None:
        return tuple([layer % (qubits - 1) + 1 if qubits > 1 else 0 for layer in range(layers)])
    if not hasattr(ranges, "__len__"):
        raise TypeError(f"ranges must be a sequence of ints, one for each layer, got {ranges!r}")
    checked = tuple([checks.integer("each of ranges", distance) for distance in ranges])
    if len(checked) != layers:
        raise ValueError(f"ranges must have one entry for each of the {layers} layers, got {len(checked)}")
    if qubits > 1 and any([distance % qubits == 0 for distance in checked]):
        raise ValueError(
            f"no range may be a multiple of num_qubits, {qubits}, as a CNOT needs two wires; got {checked}"
        )
    return checked


class Circuit(Learned):
    """Map features `[..., n]` to the unit kets `[..., 2ⁿ]` of a learned circuit. See `functional.circuit`.

    This is PennyLane's `AngleEmbedding(rotation="Y")` and then its `StronglyEntanglingLayers`. Feature i turns qubit i
    by RY. Each layer then applies RZ(c) RY(b) RZ(a) to each qubit, and a CNOT from each qubit i to qubit i + range.

    Args:
        num_qubits: n, from 1 to 28.
        num_layers: the parameter `.weight`, `[num_layers, n, 3]`, holds each (a, b, c), as PennyLane's does.
        reupload: whether to embed the features again before every layer.
        ranges: one for each layer. By default they count 1, 2, ..., n − 1 and then begin again.

    Example:
        >>> net = nn.Sequential(Circuit(4, 2), PauliReadout())
        >>> net(torch.randn(32, 4)).shape
        torch.Size([32, 4])
    """

    def __init__(
        self,
        num_qubits: int,
        num_layers: int,
        *,
        reupload: bool = False,
        ranges: Sequence[int] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_qubits = qubits = checked_qubits("num_qubits", num_qubits)
        if not qubits:
            raise ValueError("num_qubits must be at least one, got 0")
        self.num_layers, self.reupload = checks.size("num_layers", num_layers), bool(reupload)
        self.ranges = _checked_ranges(ranges, qubits, self.num_layers)
        dtype = checks.parameter_dtype(dtype)
        self.weight = nn.Parameter(torch.empty(self.num_layers, qubits, 3, device=device, dtype=dtype))
        self._gates = ";".join(self._spell_gates())
        self.reset_parameters()

    def _spell_gates(self) -> list[str]:
        wires = range(self.num_qubits)
        embedding = [spell("ry", [wire], SAMPLE, wire) for wire in wires]
        gates = embedding.copy()
        for layer, distance in enumerate(self.ranges):
            gates += embedding if layer and self.reupload else []
            for wire in wires:
                first = 3 * (layer * len(wires) + wire)
                gates += [spell(name, [wire], SHARED, slot) for slot, name in enumerate(("rz", "ry", "rz"), first)]
            gates += [spell("cnot", [wire, (wire + distance) % len(wires)]) for wire in wires if len(wires) > 1]
        return gates

    def reset_parameters(self) -> None:
        """Draw each angle uniformly from 0 to 2π, as PennyLane's `TorchLayer` does."""
        nn.init.uniform_(self.weight, 0, math.tau)

    @entry
    def forward(self, x: Tensor) -> Tensor:
        weight, qubits = value_of(self.weight), self.num_qubits
        if checks.numbers("x", x, "[..., n]", 1, real=True).shape[-1] != qubits:
            raise ValueError(f"x must have one feature for each qubit, [..., {qubits}], got {list(x.shape)}")
        checks.compatible("x", x, "the layer's weight", weight)
        if weight.shape != (self.num_layers, qubits, 3):
            raise ValueError(f"weight must have the shape {[self.num_layers, qubits, 3]}, got {list(weight.shape)}")
        return simulate(self._gates, qubits, widened(x), widened(weight), None)

    def extra_repr(self) -> str:
        return f"{self.num_qubits}, {self.num_layers}, reupload={self.reupload}, ranges={list(self.ranges)}"


class PauliReadout(nn.Module):
    """Read a state of n qubits as real `[..., len(paulis) · n]`. See `functional.pauli_expectations`.

    It has no parameters. If it is cast to half precision, so is its output, which then fits the layer that follows.

    Args:
        paulis: the letters to read, from "x", "y" and "z".

    Example:
        >>> PauliReadout("xyz")(torch.randn(5, 8, dtype=torch.complex64)).shape
        torch.Size([5, 9])
    """

    def __init__(self, paulis: str = "z") -> None:
        super().__init__()
        self.paulis, self._dtype = checked_paulis(paulis), torch.get_default_dtype()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    @entry
    def forward(self, state: State) -> Tensor:
        values = pauli_expectations(state, self.paulis)
        return values.to(self._dtype) if self._dtype.itemsize == 2 else values

    def extra_repr(self) -> str:
        return repr(self.paulis)
