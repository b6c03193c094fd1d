"""The Born rule."""

import math

import torch
from torch import Tensor

from qlayers import autograd, checks, pure, windows
from qlayers.backends.operations import Operands, Weighting
from qlayers.batching import contract, expand, known
from qlayers.pure import EntangledState, ProductState, Pure, as_complex
from qlayers.states import DensityMatrix, State


def _check_shape(vectors: Pure, dim: int) -> None:
    shape = vectors.shape
    if len(shape) != 2 or shape[1] != dim:
        paired = len(shape) == 3 and shape[-1] == 2 and not vectors.dtype.is_complex
        cure = "call torch.view_as_complex on real pairs" if paired else "give one vector in each row"
        raise ValueError(
            f"vectors must have the shape [G, {dim}] to measure a state of dimension {dim}, got {list(shape)}; {cure}"
        )


def _checked_vectors(vectors: Tensor, dim: int, held: Tensor) -> Tensor:
    checks.numbers("vectors", vectors, "[G, D]", 2)
    if vectors.ndim != 2 or vectors.shape[1] != dim:
        _check_shape(vectors, dim)
    checks.compatible("vectors", vectors, "state", held)
    return as_complex(vectors)


def measure(state: State, vectors: Pure) -> Tensor:
    """Measure states along many vectors: p_g = ⟨v_g|ρ|v_g⟩ with v_g = unit(vectors[g]).

    For a ket that is |⟨v_g|unit(ψ)⟩|². The p_g sum to one only if the vectors are an orthonormal basis.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`. A bare tensor always means kets.
        vectors: complex or real `[G, D]`, or a `ProductState` of that shape, which measures products factor by factor.

    Returns:
        Real `[..., G]`.

    Example:
        >>> import torch
        >>> measure(torch.tensor([1, 1j]), torch.tensor([[1, 1j], [1, -1j], [1, 0]]))
        tensor([1.0000, 0.0000, 0.5000])
    """
    if isinstance(vectors, Tensor):
        if isinstance(state, DensityMatrix):
            held = state.kets if state.matrix is None else state.matrix
            if isinstance(held, Tensor):
                operands = state._operands(held, _checked_vectors(vectors, held.shape[-1], held))
                family = "measure_mixture" if state.matrix is None else "measure_matrix"
                return autograd.run(family, operands, state.weighting)
        elif isinstance(state, Tensor):
            kets = as_complex(checks.numbers("state", state, "[..., D]", 1))
            vectors = _checked_vectors(vectors, kets.shape[-1], kets)
            return autograd.run("measure_mixture", Operands(kets.unsqueeze(-2), vectors=vectors), "trace")
    state = state if isinstance(state, DensityMatrix) else pure.as_pure("state", state)
    checked: Pure
    if isinstance(vectors, Tensor):
        checked = _checked_vectors(vectors, state.shape[-1], pure.held(state))
    else:
        checked = pure.as_pure("vectors", vectors)
        _check_shape(checked, state.shape[-1])
        checks.compatible("vectors", pure.held(checked), "state", pure.held(state))
    if isinstance(checked, ProductState):
        checked = pure.product_of([expand(factor, checked.batch_shape, 1) for factor in checked.factors])
    elif isinstance(checked, EntangledState):
        checked = checked.to_dense()
    return _measure_mixed(state, checked) if isinstance(state, DensityMatrix) else _measure_pure(state, checked)


def _written_out(vectors: Tensor | ProductState) -> Tensor:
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


def _measure_mixed(rho: DensityMatrix, vectors: Tensor | ProductState) -> Tensor:
    if rho.tokens is not None and rho.shares is not None:
        return windows.combine(measure(rho.tokens, vectors), rho.shares)
    if rho.kets is None or (isinstance(rho.kets, Tensor) and not _few(rho.kets, vectors)):
        return measure(rho, _written_out(vectors))
    kets, weights = rho._terms()
    if isinstance(vectors, Tensor) and known(kets.shape[-2] > kets.shape[-1]):  # ρ itself is the smaller
        weighting: Weighting = "given" if rho.weighting == "given" else "trace"
        return measure(DensityMatrix(pure.unit_kets(kets), weights, None, None, weighting), vectors)
    each = _measure_pure(kets, vectors)
    return each.squeeze(-2) * weights if known(weights.shape[-1] == 1) else contract("...l,...lg->...g", weights, each)


def _measure_pure(state: Pure, vectors: Tensor | ProductState) -> Tensor:
    factored = pure.block_by_block(_measure_pure, state, vectors)
    if factored is not None:
        return factored
    if isinstance(state, ProductState) and len(state.factors) == 1:
        return _measure_pure(state.factors[0], vectors)
    if isinstance(vectors, ProductState) and _few(state, vectors):
        return _contract_in_turn(pure.unit_kets(state), vectors)
    vectors = _written_out(vectors)
    if isinstance(state, Tensor):
        return measure(state, vectors)
    if isinstance(state, ProductState):
        return _pair(_written_out(pure.product_of(state.factors[:-1])), state.factors[-1], vectors, state.batch_shape)
    # ⟨v|gate ⊙ x⊗y⟩ = ⟨v ⊙ conj(gate)|x⊗y⟩. The fused operation scales these vectors to length one, which is undone.
    folded = pure.unit_kets(vectors) * state._unit_gate().conj()
    passed = _pair(state.factors[0], state.factors[1], folded, state.batch_shape) * pure.squared_norm(folded)
    return pure.divide(passed, state._transmitted().unsqueeze(-1))


def _pair(first: Tensor, second: Tensor, vectors: Tensor, batch: torch.Size) -> Tensor:
    # The kernels trust dtypes and devices, and `tensor_product` has not seen a state that was built by hand.
    if not (first.dtype == second.dtype == vectors.dtype and first.is_complex() and first.device == second.device):
        checks.compatible("a factor", second, "another", first)
        checked = [checks.numbers("a factor", x, "[..., D]", 1) for x in (first, second, vectors)]
        first, second, vectors = [as_complex(x) for x in checked]
    if first.shape[:-1] != second.shape[:-1]:
        first, second = expand(first, batch, 1), expand(second, batch, 1)
    return autograd.run("pair", Operands(first, second, vectors=vectors))


def _contract_in_turn(kets: Tensor, vectors: ProductState) -> Tensor:
    cut = _cut(vectors.dims)
    *leading, last = [pure.unit_kets(x) for x in (*vectors.factors[:cut], pure.product_of(vectors.factors[cut:]))]
    amplitudes = kets.unflatten(-1, (*vectors.dims[:cut], last.shape[-1])) @ last.mH
    for factor in reversed(leading):
        amplitudes = (amplitudes * factor.mH).sum(-2)
    return pure.squared_modulus(amplitudes)
