"""Composite systems."""

import torch
from torch import Tensor

from qlayers import checks
from qlayers.states import ProductState, as_complex


def tensor_product(*kets: Tensor | ProductState) -> ProductState:
    """Join kets into the product state x ⊗ y ⊗ ..., which is held as its factors.

    Args:
        kets: `[..., D1]`, `[..., D2]` and so on; their batch axes broadcast.

    Returns:
        A `ProductState` `[..., D1 * D2 * ...]`.

    Example:
        >>> tensor_product(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 10.0])).to_dense().real
        tensor([ 1., 10.,  2., 20.])
    """
    if not kets:
        raise ValueError("kets is empty; pass at least one ket")
    factors: list[Tensor] = []
    for position, ket in enumerate(kets):
        name = f"kets[{position}]"
        for factor in ket.factors if isinstance(ket, ProductState) else (ket,):
            factors.append(as_complex(checks.numbers(name, factor, "[..., D]", 1)))
            checks.compatible(name, factor, "kets[0]", factors[0])
    batches = [factor.shape[:-1] for factor in factors]
    if any(batch != batches[0] for batch in batches):
        try:
            batch = torch.broadcast_shapes(*batches)
        except RuntimeError:
            shapes = ", ".join(str(list(factor.shape)) for factor in factors)
            raise ValueError(f"the batch axes of kets must broadcast, got {shapes}; add axes of one") from None
        factors = [factor.expand(*batch, -1) for factor in factors]
    return ProductState(tuple(factors))
