"""The Born rule for kets and mixtures of them, where the kets, the vectors or both may be in factors."""

import math

from torch import Tensor

from qlayers.ops.formulas import maximum
from qlayers.ops.measure.clamp_probabilities import confine
from qlayers.ops.measure.measure_kets_via_matrix import MEASURE_MIXTURE
from qlayers.ops.measure.measure_max import MEASURE_MAX
from qlayers.ops.measure.measure_product import MEASURE_PRODUCT
from qlayers.runtime import checks
from qlayers.runtime.autograd import run
from qlayers.runtime.repeats import read_once
from qlayers.runtime.tensors import broadcast, contract, divide, expand, known, squared_modulus, squared_norm
from qlayers.states import pure
from qlayers.states.pure import EntangledState, ProductState, Pure, as_complex


def plain_vectors(vectors: Tensor | ProductState) -> Tensor:
    return vectors if isinstance(vectors, Tensor) else pure.unit_kets(vectors)


def _cut(dims: tuple[int, ...]) -> int:
    """Where the later factors start, which are written out together: at about the square root of the dimension."""
    cut = len(dims) - 1
    while cut > 1 and known(math.prod(dims[cut:]) < math.prod(dims[:cut])):
        cut -= 1
    return cut


def _few(kets: Pure, vectors: Tensor | ProductState) -> bool:
    """Whether contracting the kets with one factor after another takes less memory than writing the vectors out."""
    if not isinstance(vectors, ProductState):
        return False
    return known(math.prod(kets.shape[:-1]) < math.prod(vectors.dims[_cut(vectors.dims) :]))


def _measure_plain(
    kets: Tensor, weights: Tensor | None, mask: Tensor | None, weighting: str, vectors: Tensor
) -> Tensor:
    return read_once(lambda *mixture: run(MEASURE_MIXTURE, *mixture, vectors, weighting), (kets, weights, mask), 2)


def measure_mixture(
    kets: Pure, weights: Tensor | None, mask: Tensor | None, weighting: str, vectors: Tensor | ProductState
) -> Tensor:
    if isinstance(kets, Tensor) and not _few(kets, vectors):
        return _measure_plain(kets, weights, mask, weighting, plain_vectors(vectors))
    kets, weights = pure.terms(as_complex(kets) if isinstance(kets, Tensor) else kets, weights, mask, weighting)
    if isinstance(vectors, Tensor) and known(kets.shape[-2] > kets.shape[-1]):  # ρ itself is the smaller
        weighting = "length" if weighting == "length" else "trace"
        return run(MEASURE_MIXTURE, pure.unit_kets(kets), weights, None, vectors, weighting)
    each = measure_pure(kets, vectors)
    found = each.squeeze(-2) * weights if known(weights.shape[-1] == 1) else contract("...l,...lg->...g", weights, each)
    return confine(found, lambda: weights.sum(-1) if weighting == "length" else None)


def measure_pure(state: Pure, vectors: Tensor | ProductState) -> Tensor:
    factored = pure.block_by_block(measure_pure, state, vectors)
    if factored is not None:
        return factored
    if isinstance(state, ProductState) and len(state.factors) == 1:
        return measure_pure(as_complex(state.factors[0]), vectors)
    if isinstance(vectors, ProductState) and _few(state, vectors):
        return confine(
            _contract_in_turn(pure.unit_kets(as_complex(state) if isinstance(state, Tensor) else state), vectors)
        )
    vectors = plain_vectors(vectors)
    if isinstance(state, Tensor):
        return _measure_plain(pure.real_or_complex(state).unsqueeze(-2), None, None, "trace", vectors)
    if isinstance(state, ProductState):
        return _pair(plain_vectors(pure.product_of(state.factors[:-1])), state.factors[-1], vectors)
    # ⟨v|gate ⊙ x⊗y⟩ = ⟨v ⊙ conj(gate)|x⊗y⟩. The fused operation scales these vectors to length one, which is undone.
    folded = pure.unit_kets(vectors) * state._unit_gate().conj()
    passed = _pair(state.factors[0], state.factors[1], folded) * squared_norm(folded)
    return confine(divide(passed, state._transmitted().unsqueeze(-1)))


def largest(probabilities: Tensor, over: Tensor) -> Tensor:
    """The maximum along the last axis of a mask over the first axes."""
    rest = probabilities.shape[over.ndim :]
    return maximum(probabilities.flatten(over.ndim), over).view(*over.shape[:-1], *rest)


def measure_largest(state: Pure, vectors: Tensor | ProductState, over: Tensor) -> Tensor:
    if isinstance(vectors, ProductState):  # measuring factor by factor saves more than fusing would
        return largest(
            measure_pure(pure.masked(state, over[(..., *[None] * (len(state.shape) - 1 - over.ndim))]), vectors), over
        )
    batch, axis = state.shape[:-1], over.ndim - 1
    factors = (state,) if isinstance(state, Tensor) else state.factors
    if len(factors) > 2:
        factors = plain_vectors(ProductState(factors[:-1])), factors[-1]
    first, *second = [expand(as_complex(factor), batch, 1).movedim(axis, -2) for factor in factors]
    mask = over[(..., *[None] * (len(batch) - over.ndim))].expand(batch).movedim(axis, -1)
    gate = state.gate if isinstance(state, EntangledState) else None
    return run(MEASURE_MAX, first, second[0] if second else None, gate, mask, vectors)


def _pair(first: Tensor, second: Tensor, vectors: Tensor) -> Tensor:
    # `tensor_product` has not seen a state that was built by hand.
    if not (first.dtype == second.dtype == vectors.dtype and first.is_complex() and first.device == second.device):
        checks.compatible("a factor", second, "another", first)
        first, second, vectors = [
            as_complex(checks.numbers("a factor", x, "[..., D]", 1)) for x in (first, second, vectors)
        ]
    if first.shape[:-1] != second.shape[:-1]:
        batch = broadcast("the factors", first.shape[:-1], second.shape[:-1])
        first, second = expand(first, batch, 1), expand(second, batch, 1)
    return run(MEASURE_PRODUCT, first, second, vectors)


def _contract_in_turn(kets: Tensor, vectors: ProductState) -> Tensor:
    cut = _cut(vectors.dims)
    *leading, last = [pure.unit_kets(x) for x in (*vectors.factors[:cut], pure.product_of(vectors.factors[cut:]))]
    amplitudes = kets.unflatten(-1, (*vectors.dims[:cut], last.shape[-1])) @ last.mH
    for factor in reversed(leading):
        amplitudes = (amplitudes * factor.mH).sum(-2)
    return squared_modulus(amplitudes)
