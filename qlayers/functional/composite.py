"""Composite systems."""

from torch import Tensor

from qlayers import checks, pure
from qlayers.batching import broadcast
from qlayers.pure import EntangledState, ProductState, Pure, as_complex


def _aligned(what: str, factors: list[Tensor]) -> tuple[Tensor, ...]:
    """Give factors equally many axes. They are not expanded, so that one that broadcasts is read once."""
    axes = len(broadcast(what, *[factor.shape[:-1] for factor in factors])) + 1
    return tuple([factor if factor.ndim == axes else factor[(None,) * (axes - factor.ndim)] for factor in factors])


def _as_factor(state: Pure) -> Tensor:
    return state if isinstance(state, Tensor) else pure.unit_kets(state)


def tensor_product(*kets: Pure) -> ProductState:
    """Join kets into the product state x ⊗ y ⊗ ..., which is held as its factors.

    Args:
        kets: `[..., D1]`, `[..., D2]` and so on; their batch axes broadcast.

    Returns:
        A `ProductState` `[..., D1 * D2 * ...]`.

    Example:
        >>> import torch
        >>> tensor_product(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 10.0])).to_dense().real
        tensor([ 1., 10.,  2., 20.])
    """
    if not kets:
        raise ValueError("kets is empty; pass at least one ket")
    factors: list[Tensor] = []
    for position, ket in enumerate(kets):
        name = f"kets[{position}]"
        state = pure.as_pure(name, ket)
        factors.extend(state.factors if isinstance(state, ProductState) else [_as_factor(state)])
        checks.compatible(name, factors[-1], "kets[0]", factors[0])
    return ProductState(_aligned("kets", factors))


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
    first, second = _as_factor(pure.as_pure("x", x)), _as_factor(pure.as_pure("y", y))
    checks.compatible("y", second, "x", first)
    checks.compatible("gate", checks.numbers("gate", gate, "[D1, D2]", 2), "x", first)
    if gate.ndim != 2 or gate.shape[0] != first.shape[-1] or gate.shape[1] != second.shape[-1]:
        raise ValueError(
            f"gate must have the shape [{first.shape[-1]}, {second.shape[-1]}], a row for each entry of x and a "
            f"column for each entry of y, got {list(gate.shape)}"
        )
    return EntangledState(_aligned("x and y", [first, second]), as_complex(gate))
