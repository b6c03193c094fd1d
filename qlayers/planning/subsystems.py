"""Operators that act on some subsystems and leave the others alone. No Kronecker product is formed."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from qlayers.ops.linalg.apply_local_gate import APPLY_LOCAL_GATE
from qlayers.planning.contraction import contract, labels
from qlayers.planning.cost_model import cheapest
from qlayers.planning.forms import common_blocks, kron
from qlayers.planning.slots import alike, expand, joint, ranked
from qlayers.runtime.sizes import fixed
from qlayers.runtime.stages import Slot, emit

Dims = tuple[int, ...]
_LARGEST_GATE = 16  # its side; above this, the matrix product pays for copying the kets into its order


def size_of(dims: Sequence[int], positions: Sequence[int]) -> int:
    return math.prod([dims[position] for position in positions])


def others(dims: Sequence[int], positions: Sequence[int]) -> Dims:
    return tuple([position for position in range(len(dims)) if position not in positions])


def runs_of(positions: Sequence[int]) -> list[list[int]]:
    """Cut positions into runs that count up by one."""
    runs: list[list[int]] = []
    for position in positions:
        if runs and runs[-1][-1] + 1 == position:
            runs[-1].append(position)
        else:
            runs.append([position])
    return runs


def word(names: str, positions: Sequence[int]) -> str:
    return "".join([names[position] for position in positions])


def split(kets: Slot, dims: Sequence[Any]) -> Slot:
    return kets.reshape(*kets.shape[:-1], *dims)


def _in_one_pass(kets: Slot, gate: Slot, dims: Dims, on: Dims) -> Iterator[Slot]:
    runs, side = runs_of(sorted(on)), size_of(dims, on)
    if not (1 <= len(runs) <= 2 and side <= _LARGEST_GATE):
        return
    outs, ins, order = labels(len(on)), labels(len(on), len(on)), [on.index(position) for position in sorted(on)]
    gate = gate.reshape(*gate.shape[:-2], *[dims[position] for position in on] * 2)
    gate = contract(f"...{outs}{ins}->...{word(outs, order)}{word(ins, order)}", gate).flatten(-2 * len(on))
    batch = joint(kets.shape[:-1], gate.shape[:-1])
    gate = ranked(gate, len(batch) + 1)
    axes = max([axis + 1 for axis, size in enumerate(gate.shape[:-1]) if size != 1], default=0)  # later ones share it
    ends = [end for run in runs for end in (run[0], run[-1] + 1)]
    before, *rest = [math.prod(dims[start:end]) for start, end in itertools.pairwise([0, *ends, len(dims)])]
    count, sizes = math.prod(batch[:axes]), rest if len(runs) == 2 else [rest[0], 1, 1, rest[1]]
    state = expand(ranked(kets, len(batch) + 1), *batch).reshape(count, math.prod(batch[axes:]) * before, *sizes)
    operands = alike(state, expand(gate, *batch[:axes]).reshape(count, side, side))
    yield emit(APPLY_LOCAL_GATE, *operands).reshape(*batch, math.prod(dims))


def on_kets(kets: Slot, operator: Slot, dims: Dims, on: Dims) -> Slot:
    """Apply `[..., d_out, d]` to `[..., D]`. An output of another dimension stands where the earliest of `on` stood."""
    names, dim_out, sizes = labels(len(dims)), fixed(operator.shape[-2]), [dims[position] for position in on]
    if dim_out == size_of(dims, on):
        outs, shape = labels(len(on), len(dims)), sizes
        result = "".join([outs[on.index(i)] if i in on else names[i] for i in range(len(dims))])
    else:
        outs, shape, rest = "o", [dim_out], word(names, others(dims, on))
        result = rest[: min(on, default=0)] + "o" + rest[min(on, default=0) :]
    blocks = operator.reshape(*operator.shape[:-2], *shape, *sizes)
    found = contract(f"...{names},...{outs}{word(names, on)}->...{result}", split(kets, dims), blocks)
    found = found.flatten(-len(result))
    return cheapest(_in_one_pass(kets, operator, dims, on) if outs != "o" else [], [found])


def touched_factors(factors: Sequence[int], dims: Dims, on: Dims) -> tuple[slice, slice]:
    """The run of a product's factors that holds the subsystems `on`, and the run of subsystems that it makes up."""
    blocks = common_blocks(factors, dims)
    touched = [block for block in blocks if any([block[1].start <= i < block[1].stop for i in on])] or blocks[:1]
    (first, first_dims), (last, last_dims) = touched[0], touched[-1]
    return slice(first.start, last.stop), slice(first_dims.start, last_dims.stop)


def on_factors(factors: Sequence[Slot], operator: Slot, dims: Dims, on: Dims) -> tuple[Slot, ...]:
    """`on_kets` for a product. The factors that the operator does not touch stay as they are."""
    if len(factors) == 1:
        return (on_kets(factors[0], operator, dims, on),)
    ours, theirs = touched_factors([fixed(factor.shape[-1]) for factor in factors], dims, on)
    image = on_kets(kron(factors[ours]), operator, dims[theirs], tuple([i - theirs.start for i in on]))
    return *factors[: ours.start], image, *factors[ours.stop :]


def on_matrices(matrices: Slot, kraus: Slot, dims: Dims, on: Dims) -> Iterator[Slot]:
    """A matrix is a ket of twice the subsystems: K acts on those of its rows, and conj(K) on those of its columns."""
    entries, of_columns = matrices.flatten(-2), tuple([len(dims) + position for position in on])
    side = size_of(dims, others(dims, on)) * fixed(kraus.shape[-2])
    half = on_kets(entries.unsqueeze(-2), contract("...*->...", kraus), dims + dims, of_columns)
    yield split(contract("...ke->...e", on_kets(half, kraus, (*dims, side), on)), (side, side))
    if side == math.prod(dims):
        both = contract("...kia,...kjb*->...ijab", kraus, kraus).flatten(-2).flatten(-3, -2)
        yield split(on_kets(entries, both, dims + dims, on + of_columns), (side, side))
