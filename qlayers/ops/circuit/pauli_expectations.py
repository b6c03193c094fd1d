"""⟨X⟩, ⟨Y⟩ or ⟨Z⟩ of each qubit, in kets of any length. `paulis` has each letter at most once.

`template` is an empty tensor that gives the result its size.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.circuit.gates import qubits_of, sample_qubits
from qlayers.ops.circuit.reference import bit_table
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, register
from qlayers.runtime.tensors import contract, divide, parts, squared_modulus


def formula(kets: Tensor, template: Tensor, paulis: str) -> Tensor:
    qubits = qubits_of(kets.shape[-1])
    if not qubits:
        return squared_modulus(kets)[..., :0]
    # The real numbers of each ket, at a scale where their squares neither overflow nor vanish.
    numbers = parts(kets).flatten(-2) if kets.is_complex() else kets
    peak = numbers.detach().abs().amax(-1, keepdim=True)
    numbers = numbers * divide(torch.ones_like(peak), peak)
    high, low = qubits // 2, qubits - qubits // 2
    squares = numbers.square().unflatten(-1, (2**high, 2**low, 1 + kets.is_complex()))
    marginals, found = [(squares.sum((-2, -1)), high), (squares.sum(-3).sum(-1), low)], {}
    if "z" in paulis:
        found["z"] = torch.cat([contract("...i,qi->...q", x, 1 - 2 * bit_table(n, x)) for x, n in marginals if n], -1)
    if "x" in paulis or "y" in paulis:
        kets = torch.view_as_complex(numbers.unflatten(-1, (2**qubits, 2))) if kets.is_complex() else numbers
        halves = [kets.unflatten(-1, (2**wire, 2, 2 ** (qubits - 1 - wire))).unbind(-2) for wire in range(qubits)]
        cross = 2 * torch.stack([(zero.conj() * one).sum((-2, -1)) for zero, one in halves], -1)
        found["x"], found["y"] = (cross.real, cross.imag) if cross.is_complex() else (cross, 0 * cross)
    values = divide(torch.cat([found[letter] for letter in paulis], -1), marginals[0][0].sum(-1, keepdim=True))
    return values + (values.detach().clamp(-1, 1) - values.detach())  # what rounding left outside, gradient unchanged


def derive(call: Mapping[str, Any]) -> dict[str, int | str]:
    paulis, qubits = call["paulis"], qubits_of(call["dim"])
    if qubits is None or call["outputs"] != qubits * len(paulis) or len(set(paulis) & set("xyz")) != len(paulis):
        raise ValueError(
            f"qlayers::pauli_expectations needs kets of n qubits, distinct letters and n outputs for each, got a size "
            f"of {call['dim']}, {paulis!r} and {call['outputs']}; give a traced program inputs like those it was "
            "traced with"
        )
    return {"qubits": qubits, **{f"{letter}_place": paulis.find(letter) for letter in "xyz"}}


def fit(sizes: Sizes, options: tuple[Any, ...]) -> tuple[Sizes, tuple[Any, ...]]:
    qubits = sample_qubits(sizes["dim"])
    return {**sizes, "dim": 2**qubits, "outputs": qubits * len(options[0])}, options


PAULI_EXPECTATIONS = register(
    Operation(
        "pauli_expectations",
        formula,
        operands={"kets": Operand("... dim", operands.KETS), "template": Operand("0 outputs", (torch.float32,))},
        results={"result": Buffer("... outputs", torch.float32)},
        options={"paulis": ("z", "yzx")},
        # The values are a copy of the result, which the caller may thus change in place.
        kept={"norms": Buffer("...", torch.float32), "values": Buffer("... outputs", torch.float32, True)},
        follows_precision=False,
        derive=derive,
        fit=fit,
    )
)
