"""A list of gates on kets, or on |0…0⟩ where there is no start. It is linear in the start, which it does not scale.

`template` is an empty tensor that gives the result its size, precision and device, since the rest may all be absent.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from qlayers.ops import operands
from qlayers.ops.circuit.gates import (
    MAX_QUBITS,
    SAMPLE,
    SHARED,
    join_runs,
    parse,
    qubits_of,
    sample_circuit,
    sample_qubits,
)
from qlayers.ops.circuit.reference import formula
from qlayers.ops.circuit.schedule import Schedule, schedule
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, Work, register

# For the C++ kernel. A block and its gradient fit in the second-level cache, and the widest vector has 2⁴ lanes.
BLOCK_BITS, LOW_BITS = 13, 4
_ABOUT_ONE_AXIS = 0.6  # the work of such a rotation
MOST_QUBITS_IN_LANES = 12  # up to which the lanes of a vector may hold whole samples instead


def _table(found: Schedule) -> str:
    """The numbers that csrc/circuit/schedule.h reads."""
    numbers = [found.phase, found.block_bits, len(found.start_basis), *found.start_basis, len(found.stages)]
    for stage in found.stages:
        numbers += stage.live, len(stage.basis), *stage.basis, len(stage.steps)
        for step in stage.steps:
            numbers += step.kind, step.flip, step.value, step.control, step.live, len(step.rotations)
            numbers += [number for rotation in step.rotations for number in rotation]
    return "".join([f"{number} " for number in numbers])


@functools.lru_cache(256)
def _tables(gates: str, qubits: int, slots: int, shared_slots: int, has_start: bool) -> dict[str, int | str]:
    """The kernels trust the gates to fit their operands, so that is checked here."""
    counts = {SAMPLE: slots, SHARED: shared_slots}
    for gate in parse(gates)[0]:
        if max(gate.wires) >= qubits or any([x.slot >= counts[x.source] for x in gate.rotations if x.source in counts]):
            raise ValueError(
                f"qlayers::circuit needs more than {qubits} qubits, {slots} angles or {shared_slots} shared angles "
                "for its gates; give a traced program inputs like those it was traced with"
            )
    plan = functools.partial(schedule, gates, qubits, has_start)
    return {
        "qubits": qubits,
        "table": _table(plan(BLOCK_BITS, LOW_BITS)) if qubits >= LOW_BITS else "",
        "lanes_table": _table(plan(qubits, 0)) if qubits <= MOST_QUBITS_IN_LANES else "",
    }


def derive(call: Mapping[str, Any]) -> Mapping[str, int | str]:
    qubits = qubits_of(call["dim"])
    if qubits is None or qubits > MAX_QUBITS or call.get("start_dim", call["dim"]) != call["dim"]:
        raise ValueError(
            f"qlayers::circuit needs a template and a start of one size, a power of two up to 2**{MAX_QUBITS}; "
            "give a traced program inputs like those it was traced with"
        )
    return _tables(call["gates"], qubits, call.get("slots", 0), call.get("shared_slots", 0), "start_dim" in call)


def fit(sizes: Sizes, options: tuple[Any, ...]) -> tuple[Sizes, tuple[Any, ...]]:
    """The kernels' machine code does not depend on the gates, so one short list of them stands for all."""
    qubits = sample_qubits(sizes["dim"])
    counts = {name: count for name, count in (("slots", 11), ("shared_slots", 7)) if sizes.get(name)}
    sizes = {**sizes, **counts, "dim": 2**qubits, "start_dim": 2**qubits}
    return sizes, (sample_circuit(qubits, sizes.get("slots", 0), sizes.get("shared_slots", 0)),)


def work(batch: int, dim: int, slots: int, gates: str) -> Work:
    """The unit is a general one-qubit gate on one amplitude. A permutation of the amplitudes is free."""
    each = [gate.rotations for gate in join_runs(parse(gates)[0]) if gate.kind not in ("cnot", "swap")]
    count = sum([1 if len({rotation.axis for rotation in rotations}) > 1 else _ABOUT_ONE_AXIS for rotations in each])
    return Work(batch * dim * count, batch * dim, 0, batch * slots)


CIRCUIT = register(
    Operation(
        "circuit",
        formula,
        operands={
            "template": Operand("0 dim", operands.COMPLEX),
            "angles": Operand("... slots", (torch.float32,), optional=True),
            "shared": Operand("shared_slots", (torch.float32,), optional=True),
            "start": Operand("... start_dim", operands.COMPLEX, optional=True),
        },
        results={"result": Buffer("... dim", torch.complex64, for_backward=True)},
        options={"gates": ("",)},
        work=work,
        follows_precision=False,
        derive=derive,
        fit=fit,
    )
)
