"""The spectral readers. Each asks for the smallest matrix that has the spectrum, and ends the plan with the solver."""

import math

from qlayers.ops.spectral.entanglement_entropy import ENTANGLEMENT_ENTROPY
from qlayers.ops.spectral.nuclear_norm import NUCLEAR_NORM
from qlayers.ops.spectral.spectral_sum import SPECTRAL_SUM
from qlayers.planning import readers, traces
from qlayers.planning.chain.link import TRUE, Link
from qlayers.planning.contraction import contract
from qlayers.planning.forms import unit
from qlayers.planning.planner import Planner
from qlayers.planning.slots import add, alike, elementwise, expand, joint, ones, select, times
from qlayers.runtime.programs import planned
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import known

_MOST_GROWTH = 4  # how many times larger than its matrices, or than all that it holds, the kets of a state may be


def kets_for_spectra(link: Link) -> int | None:
    """The number of kets from which to take the spectrum, or None if the matrices are the better source.

    Kets give a state's true rank, where rounded matrices do not. Many of them are taken only if they cost little room.
    """
    count, width = link.num_kets, sum(link.factor_dims or (link.dim,))
    if count is None or not known(count * width > _MOST_GROWTH * link.dim * link.dim):
        return count
    held = sum([tensor.numel() for tensor in link.tensors if tensor is not None])
    return None if known(math.prod(link.batch) * count * width > _MOST_GROWTH * held) else count


def _entropy_of_kets(state: Link, rule: str, alpha: float) -> Slot:
    """That of a positive state at trace one."""
    rows = readers.rows_of(state).written_out()
    # The solver scales the kets to length one and the weights to a sum of one.
    weights = rows.coefficients() if rows.weighting in ("norm", "length") else rows.weights
    kets, tokens = select(rows.factors[0], rows.mask, 1), rows.tokens
    weights = expand(weights or ones(state.held, 1), *tokens)
    return expand(emit(ENTANGLEMENT_ENTROPY, expand(kets, *tokens), weights, rule, alpha), *state.batch)


def _spectral_sum(state: Link, rule: str, alpha: float) -> Slot:
    return expand(emit(SPECTRAL_SUM, Planner().matrices(state, False).entries, rule, alpha), *state.batch)


def _fidelity_of_kets(first: Link, second: Link, squared: bool) -> Slot:
    """With ρ = A A† and σ = B B†, √F is the sum of the singular values of A†B.

    The weights are applied after the dot products. So the rows of equal kets stay proportional but for the rounding of
    that last step, which the nuclear norm can recognise.
    """
    pair = [readers.rows_of(link).written_out() for link in (first, second)]
    overlaps = contract("...rd*,...sd->...rs", *[unit(rows.factors[0], rows.mask) for rows in pair])
    roots = contract("...r,...s->...rs", *[elementwise(rows.coefficients(), "sqrt") for rows in pair])
    root = emit(NUCLEAR_NORM, times(overlaps, roots))
    return expand(
        readers.finished(times(root, root) if squared else root, first, second), *joint(first.batch, second.batch)
    )


def _trace_distance(first: Link, second: Link) -> Slot:
    """From matrices in the states' own precision."""
    ours, theirs = alike(*[Planner().matrices(link, False).entries for link in (first, second)])
    norm = emit(SPECTRAL_SUM, add(ours, contract("...->...", theirs, scale=-1)), "absolute", 1.0)
    found = traces.clamped(
        contract("...->...", norm, scale=0.5), "true" if first.kind == second.kind == TRUE else "any"
    )
    return expand(found, *joint(first.batch, second.batch))


entropy_of_kets, spectral_sum = planned(_entropy_of_kets), planned(_spectral_sum)
fidelity_of_kets, trace_distance = planned(_fidelity_of_kets), planned(_trace_distance)
