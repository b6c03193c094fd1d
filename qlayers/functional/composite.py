"""Composite systems."""

from typing import Any, overload

import torch
from torch import Tensor

from qlayers.planning.chain.bases import Kets, are_sites
from qlayers.planning.chain.joins import TensorProduct
from qlayers.planning.chain.link import Link
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast
from qlayers.states import DensityMatrix, EntangledState, ProductState, Pure, State, pure
from qlayers.states.aliasing import Shared
from qlayers.states.arguments import as_state, parent_link
from qlayers.states.density_matrix import state_of


def _aligned(what: str, factors: list[Tensor]) -> tuple[Tensor, ...]:
    """Give factors equally many axes. They are not expanded, so that one that broadcasts is read once."""
    axes = len(broadcast(what, *[factor.shape[:-1] for factor in factors])) + 1
    return tuple([factor if factor.ndim == axes else factor[(None,) * (axes - factor.ndim)] for factor in factors])


def _product_of(chains: list[Link]) -> Link:
    joint = chains[0]
    for chain in chains[1:]:
        joint = TensorProduct(joint, chain)
    return joint


def _as_factor(state: Pure) -> Tensor:
    return state if isinstance(state, Tensor) else pure.unit_kets(state)


@overload
def tensor_product(*kets: Pure) -> ProductState: ...
@overload
def tensor_product(*kets: State) -> ProductState | DensityMatrix: ...
@entry
def tensor_product(*kets: State) -> ProductState | DensityMatrix:
    """Join kets or density matrices into the product state x ⊗ y ⊗ ..., which is held as its factors.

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
        shared: Shared = []
        chains = [parent_link(as_state(f"kets[{position}]", ket), shared) for position, ket in enumerate(kets)]
        broadcast("kets", *[chain.batch for chain in chains])
        runs: list[list[Link]] = []  # neighbouring pure states are joined first, so that they make one ket
        for position, chain in enumerate(chains):
            checks.compatible(f"kets[{position}]", chain.held, "kets[0]", chains[0].held)
            if runs and isinstance(chain, Kets) and isinstance(runs[-1][-1], Kets):
                runs[-1].append(chain)
            else:
                runs.append([chain])
        return state_of(_product_of([_product_of(run) for run in runs]), shared)
    if (sites := _of_sites(kets)) is not None:
        return sites
    factors: list[Tensor] = []
    for position, ket in enumerate(kets):
        name = f"kets[{position}]"
        checked = pure.kept(pure.as_pure(name, ket))
        factors += checked.factors if isinstance(checked, ProductState) else (_as_factor(checked),)
        checks.compatible(name, factors[-1], "kets[0]", factors[0])
    return ProductState(_aligned("kets", factors))


def _of_sites(kets: tuple[Any, ...]) -> ProductState | None:
    """Many small factors of one layout are checked and copied at once, as the one tensor that plans then read."""
    first = kets[0]
    if torch.compiler.is_compiling() or not all([type(ket) is Tensor and not ket.is_nested for ket in kets]):
        return None
    if len({(ket.shape, ket.dtype, ket.device, ket.layout) for ket in kets}) > 1 or first.ndim == 0:
        return None
    if not are_sites((first.shape[-1],) * len(kets)) or first.shape[-2:-1] == first.shape[-1:]:
        return None
    stacked = pure.widened(torch.stack([checks.numbers("kets[0]", first, "[..., D]", 1), *kets[1:]], -2))
    state = ProductState(stacked.unbind(-2))
    vars(state).update(_stacked=(state.factors, stacked), _shared=state._shared[:1])  # the views share one count
    return state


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
    first, second = _as_factor(pure.kept(pure.as_pure("x", x))), _as_factor(pure.kept(pure.as_pure("y", y)))
    checks.compatible("y", second, "x", first)
    checks.compatible("gate", checks.numbers("gate", gate, "[D1, D2]", 2), "x", first)
    if gate.ndim != 2 or gate.shape[0] != first.shape[-1] or gate.shape[1] != second.shape[-1]:
        raise ValueError(
            f"gate must have the shape [{first.shape[-1]}, {second.shape[-1]}], a row for each entry of x and a "
            f"column for each entry of y, got {list(gate.shape)}"
        )
    return EntangledState(_aligned("x and y", [first, second]), pure.kept(pure.widened(gate)))
