"""A circuit is run gate by gate, or with the gates that all samples share as one matrix."""

import math
from collections.abc import Iterator

from qlayers.ops.circuit.circuit import CIRCUIT
from qlayers.ops.circuit.gates import SAMPLE, parse
from qlayers.ops.circuit.pauli_expectations import PAULI_EXPECTATIONS
from qlayers.planning.contraction import contract
from qlayers.planning.cost_model import cheapest
from qlayers.planning.slots import as_complex, as_dtype, constant, linear_in_rows
from qlayers.runtime.programs import planned
from qlayers.runtime.sizes import estimate, fixed
from qlayers.runtime.stages import Slot, emit

_REAL_GATES = ("ry", "cry", "h", "x", "z", "cnot", "cz", "swap")


def _simulate(gates: str, qubits: int, angles: Slot | None, shared: Slot | None, start: Slot | None) -> Slot:
    """It takes the operands of `CIRCUIT`, of which `angles` and `start` have the same batch axes. One must be there."""
    dim, batched = 1 << qubits, angles or start
    start = start and as_complex(start)  # the kernel needs that, but `batched` stays real for a product with a matrix
    like = batched or shared
    assert like is not None
    template = constant(like, "zeros", 0, dim, like.dtype.to_complex())
    shared = shared.flatten() if shared is not None and shared.numel() != 0 else None

    def through_a_matrix() -> Iterator[Slot]:
        if batched is None or estimate(math.prod(batched.shape[:-1])) <= 2 * dim:
            return
        words = gates.split(";")
        own = [any([rotation.source == SAMPLE for rotation in gate.rotations]) for gate in parse(gates)[0]]
        end = max([place for place, is_own in enumerate(own, 1) if is_own], default=0)
        identity = constant(like, "identities", dim, dim, template.dtype)
        rows = emit(CIRCUIT, template, None, shared, identity, ";".join(words[end:]))
        kets = batched if angles is None else emit(CIRCUIT, template, angles, shared, start, ";".join(words[:end]))
        if start is None and all([word.split()[0] in _REAL_GATES for word in words[:end]]):
            kets = as_dtype(kets, kets.dtype.to_real())
        if kets.is_complex():
            yield contract("...i,ij->...j", kets, rows)
        else:
            yield linear_in_rows(rows, lambda parts: contract("...i,ij->...j", kets, parts))

    return cheapest([emit(CIRCUIT, template, angles, shared, start, gates)], through_a_matrix())


def _read_qubits(kets: Slot, letters: str) -> Slot:
    outputs = (fixed(kets.shape[-1]).bit_length() - 1) * len(letters)
    return emit(PAULI_EXPECTATIONS, kets, constant(kets, "zeros", 0, outputs), letters)


simulate, read_qubits = planned(_simulate, strict=True), planned(_read_qubits, strict=True)
