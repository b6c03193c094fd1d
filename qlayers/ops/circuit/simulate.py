"""Run a circuit the cheaper way: gate by gate, or with the gates that all samples share as one matrix."""

import functools
import math

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.ops.circuit.circuit import CIRCUIT
from qlayers.ops.circuit.gates import SAMPLE, join_runs, parse
from qlayers.runtime.autograd import run
from qlayers.runtime.precision import autocast_dtype
from qlayers.runtime.record import DOUBLE
from qlayers.runtime.tensors import certain, parts

_REAL_GATES = ("ry", "cry", "h", "x", "z", "cnot", "cz", "swap")
# Times on one AVX2 core, forward plus backward, in units of a general one-qubit gate on one amplitude.
_ONE_AXIS = 0.6  # a rotation about one axis
_CALLS = 3e5  # the further calls that the matrix needs
# The product with the matrix: for each amplitude, and for each amplitude and entry of a row.
_COMPLEX_PRODUCT, _REAL_PRODUCT = (9, 0.38), (12, 0.2)


@functools.lru_cache(256)
def _split(gates: str) -> tuple[str, str, float, bool]:
    words, parsed = gates.split(";"), parse(gates)[0]
    own = [place for place, gate in enumerate(parsed, 1) if any([x.source == SAMPLE for x in gate.rotations])]
    end, cost = max(own, default=0), 0.0
    for gate in join_runs(parsed[end:]):
        if gate.kind not in ("cnot", "swap"):
            cost += 1 if len({rotation.axis for rotation in gate.rotations}) > 1 else _ONE_AXIS
    real = all([word.split()[0] in _REAL_GATES for word in words[:end]])
    return ";".join(words[:end]), ";".join(words[end:]), cost, real


@_torch.run_while_tracing
def _shared_tail(gates: str) -> tuple[str, str, float, bool]:
    """The gates up to the last one with a sample's own angle, the rest, its cost, and whether the first are real."""
    return _split(gates)


def simulate(gates: str, qubits: int, angles: Tensor | None, shared: Tensor | None, start: Tensor | None) -> Tensor:
    """Take the operands of `CIRCUIT`, of which `angles` and `start` have the same batch axes. One must be there."""
    dim, batched = 1 << qubits, start if angles is None else angles
    like = shared if batched is None else batched
    assert like is not None
    if shared is not None and certain(shared.shape[0] == 0):
        shared = None
    dtype = torch.complex128 if like.dtype in DOUBLE else torch.complex64
    template = torch.empty((0, dim), dtype=dtype, device=like.device)
    batch = 1 if batched is None else math.prod(batched.shape[:-1])
    if like.is_cpu and certain(batch > 2 * dim):
        head, tail, cost, real = _shared_tail(gates)
        if_complex, if_real = [each + dim * entry for each, entry in (_COMPLEX_PRODUCT, _REAL_PRODUCT)]
        # Autocast would round a real product to half precision, and leaves a complex one alone.
        real = real and start is None and if_real < if_complex and autocast_dtype("cpu") is None
        if certain((batch * (cost - (if_real if real else if_complex)) - dim * cost) * dim > _CALLS):
            rows = run(CIRCUIT, template, None, shared, torch.eye(dim, dtype=dtype, device=like.device), tail)
            kets = start if angles is None else run(CIRCUIT, template, angles, shared, start, head)
            assert kets is not None
            if not real:
                return kets @ rows
            found = kets.real.contiguous() @ parts(rows).flatten(-2)
            return torch.view_as_complex(found.unflatten(-1, (dim, 2)))
    return run(CIRCUIT, template, angles, shared, start, gates)
