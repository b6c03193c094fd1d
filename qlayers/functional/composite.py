"""Composite systems."""

from typing import overload

from torch import Tensor

from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast, known, kron
from qlayers.states import Dense, DensityMatrix, EntangledState, ProductState, Pure, State, pure
from qlayers.states.batched import keep
from qlayers.states.density import as_density
from qlayers.states.pure import as_complex
from qlayers.states.weighted import from_rows


def _aligned(what: str, factors: list[Tensor]) -> tuple[Tensor, ...]:
    """Give factors equally many axes. They are not expanded, so that one that broadcasts is read once."""
    axes = len(broadcast(what, *[factor.shape[:-1] for factor in factors])) + 1
    return tuple([factor if factor.ndim == axes else factor[(None,) * (axes - factor.ndim)] for factor in factors])


def _as_factor(state: Pure) -> Tensor:
    return state if isinstance(state, Tensor) else pure.unit_kets(state)


@overload
def tensor_product(*kets: Pure) -> ProductState: ...
@overload
def tensor_product(*kets: State) -> ProductState | DensityMatrix: ...
@entry
def tensor_product(*kets: State) -> ProductState | DensityMatrix:
    """Join kets into the product state x ⊗ y ⊗ ..., which is held as its factors.

    Args:
        kets: pure states `[..., D1]`, `[..., D2]` and so on, or density matrices; their batch axes broadcast.

    Returns:
        A `ProductState` `[..., D1 * D2 * ...]`, or the `DensityMatrix` ρ ⊗ σ ⊗ ... if any argument is one.

    Example:
        >>> import torch
        >>> tensor_product(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 10.0])).to_dense().real
        tensor([ 1., 10.,  2., 20.])
    """
    if not kets:
        raise ValueError("kets is empty; pass at least one ket")
    if any([isinstance(ket, DensityMatrix) for ket in kets]):
        joint, *others = [as_density(f"kets[{position}]", ket) for position, ket in enumerate(kets)]
        for position, other in enumerate(others, 1):
            checks.compatible(f"kets[{position}]", other._held, "kets[0]", joint._held)
            broadcast("kets", joint.batch_shape, other.batch_shape)
            joint = _mixed_product(joint, other)
        return keep(joint)
    factors: list[Tensor] = []
    for position, ket in enumerate(kets):
        name = f"kets[{position}]"
        factors.extend(_factors(keep(pure.as_pure(name, ket))))
        checks.compatible(name, factors[-1], "kets[0]", factors[0])
    return ProductState(_aligned("kets", factors))


def _factors(state: Pure) -> tuple[Tensor, ...]:
    return state.factors if isinstance(state, ProductState) else (_as_factor(state),)


def _mixed_product(rho: DensityMatrix, sigma: DensityMatrix) -> DensityMatrix:
    ours, theirs, dim, other_dim = rho.num_kets, sigma.num_kets, rho.shape[-1], sigma.shape[-1]
    if ours is None or theirs is None or known(ours * theirs * (dim + other_dim) > 2 * (dim * other_dim) ** 2):
        entries = rho.to_dense()[..., :, None, :, None] * sigma.to_dense()[..., None, :, None, :]
        return Dense(entries.flatten(-4, -3).flatten(-2), hermitian=True)
    (first, first_weights), (second, second_weights) = rho._rows(), sigma._rows()
    grid = [x.unsqueeze(-2) for x in _factors(first)] + [y.unsqueeze(-3) for y in _factors(second)]
    factors = [factor.expand(*factor.shape[:-3], ours, theirs, -1).flatten(-3, -2) for factor in grid]
    return from_rows(ProductState(_aligned("kets", factors)), kron(first_weights, second_weights))


@entry
def entangle(x: Pure, y: Pure, gate: Tensor) -> EntangledState:
    """Make the pure state unit(gate ⊙ x⊗y), which is entangled unless the gate has rank one.

    It is held as x, y and the gate, and `measure` reads it in that form.

    Args:
        x: kets `[..., D1]`.
        y: kets `[..., D2]`; the batch axes broadcast.
        gate: complex or real `[D1, D2]`. Its scale never matters.

    Returns:
        An `EntangledState` `[..., D1 * D2]`.

    Example:
        >>> import torch
        >>> entangle(torch.ones(2), torch.ones(2), torch.eye(2)).to_dense().real
        tensor([0.7071, 0.0000, 0.0000, 0.7071])
    """
    first, second = _as_factor(keep(pure.as_pure("x", x))), _as_factor(keep(pure.as_pure("y", y)))
    checks.compatible("y", second, "x", first)
    checks.compatible("gate", checks.numbers("gate", gate, "[D1, D2]", 2), "x", first)
    if gate.ndim != 2 or gate.shape[0] != first.shape[-1] or gate.shape[1] != second.shape[-1]:
        raise ValueError(
            f"gate must have the shape [{first.shape[-1]}, {second.shape[-1]}], a row for each entry of x and a "
            f"column for each entry of y, got {list(gate.shape)}"
        )
    return EntangledState(_aligned("x and y", [first, second]), keep(as_complex(gate)))
