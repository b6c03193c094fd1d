"""States that are held as their factors until a function asks for more."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qlayers import autograd, checks
from qlayers.backends.operations import Operands, Weighting


def as_complex(kets: Tensor) -> Tensor:
    """Kets as complex64, or as complex128 if they are in double precision."""
    if kets.dtype in (torch.complex64, torch.complex128):
        return kets
    return kets.to(torch.complex64) if kets.is_complex() else autograd.run("polar", Operands(kets))


def kron(first: Tensor, second: Tensor) -> Tensor:
    return (first.unsqueeze(-1) * second.unsqueeze(-2)).flatten(-2)


def _index_batch(tensor: Tensor, index: Any, own_axes: int) -> Tensor:
    """Index the batch axes alone: the full slices make torch refuse an index that reaches further."""
    return tensor[(*(index if isinstance(index, tuple) else (index,)), *[slice(None)] * own_axes)]


def _converter(like: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    """Read the arguments of `Tensor.to`. A dtype sets the precision and never drops an imaginary part."""
    target = torch.empty(0, dtype=like.real.dtype, device=like.device).to(*args, **kwargs)
    if not (target.is_floating_point() or target.is_complex()):
        raise TypeError(f"dtype must be complex or floating point, got {target.dtype}")
    double = target.dtype in (torch.float64, torch.complex128)
    real, complex_ = (torch.float64, torch.complex128) if double else (torch.float32, torch.complex64)
    non_blocking = kwargs.get("non_blocking", False)
    return lambda x: x.to(
        target.device, complex_ if x.is_complex() else real if x.is_floating_point() else x.dtype, non_blocking
    )


@dataclass(eq=False, repr=False)
class ProductState:
    """The pure state x ⊗ y ⊗ ..., held as its factors. `tensor_product` makes one.

    Its shape is that of the ket, `[..., D1 * D2 * ...]`.

    Example:
        >>> from qlayers.functional import tensor_product
        >>> tensor_product(torch.ones(5, 2), torch.ones(5, 3))
        ProductState(shape=[5, 6], dims=(2, 3), dtype=torch.complex64, device=cpu)
    """

    factors: tuple[Tensor, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(factor.shape[-1] for factor in self.factors)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.factors[0].shape[:-1], math.prod(self.dims)))

    @property
    def dtype(self) -> torch.dtype:
        return self.factors[0].dtype

    @property
    def device(self) -> torch.device:
        return self.factors[0].device

    def to_dense(self) -> Tensor:
        """The ket `[..., D1 * D2 * ...]`, first factor slowest, as in `torch.kron`."""
        joint = self.factors[0]
        for factor in self.factors[1:]:
            joint = kron(joint, factor)
        return joint

    def _map(self, function: Callable[[Tensor], Tensor]) -> ProductState:
        return ProductState(tuple(function(factor) for factor in self.factors))

    def to(self, *args: Any, **kwargs: Any) -> ProductState:
        """Move or cast like `Tensor.to`. A real dtype sets the precision; the state stays complex."""
        return self._map(_converter(self.factors[0], args, kwargs))

    def detach(self) -> ProductState:
        return self._map(Tensor.detach)

    def __getitem__(self, index: Any) -> ProductState:
        return self._map(lambda factor: _index_batch(factor, index, 1))

    def __repr__(self) -> str:
        return f"ProductState(shape={list(self.shape)}, dims={self.dims}, dtype={self.dtype}, device={self.device})"


@dataclass(eq=False, repr=False)
class DensityMatrix:
    """A batch of density matrices `[..., D, D]`, held as weighted kets until `to_dense` is called.

    `mix` and `DensityMatrix.from_dense` make one. Like a view, it shares memory with the tensors that it was made from.

    Example:
        >>> from qlayers.functional import mix
        >>> rho = mix(torch.eye(2))
        >>> rho
        DensityMatrix(shape=[2, 2], 2 kets, dtype=torch.complex64, device=cpu)
        >>> rho.to_dense().real
        tensor([[0.5000, 0.0000],
                [0.0000, 0.5000]])
    """

    kets: Tensor | None = None  # [..., L, D], of any length
    weights: Tensor | None = None  # [..., L]
    mask: Tensor | None = None  # [..., L]
    matrix: Tensor | None = None  # [..., D, D], in place of the three above
    weighting: Weighting = "trace"

    @staticmethod
    def from_dense(rho: Tensor) -> DensityMatrix:
        """Wrap Hermitian matrices `[..., D, D]` as they are. The gradient that reaches `rho` is Hermitian."""
        checks.numbers("rho", rho, "[..., D, D]", 2)
        if rho.shape[-1] != rho.shape[-2]:
            raise ValueError(f"rho must be square, [..., D, D], got {list(rho.shape)}; for kets use mix")
        return DensityMatrix(matrix=as_complex(rho))

    @property
    def _held(self) -> Tensor:
        held = self.kets if self.matrix is None else self.matrix
        assert held is not None
        return held

    @property
    def shape(self) -> torch.Size:
        *batch, _, dim = self._held.shape
        return torch.Size((*batch, dim, dim))

    @property
    def dtype(self) -> torch.dtype:
        return self._held.dtype

    @property
    def device(self) -> torch.device:
        return self._held.device

    def to_dense(self) -> Tensor:
        """The matrices `[..., D, D]`, made with no outer product stored."""
        if self.matrix is not None:
            return (self.matrix + self.matrix.mH) / 2  # the same values, with a Hermitian gradient
        return autograd.run("density", Operands(self._held, None, None, self.weights, self.mask), self.weighting)

    def _map(self, function: Callable[[Tensor, int], Tensor]) -> DensityMatrix:
        """Apply a function to each tensor and the number of its axes that follow the batch."""
        held = {name: getattr(self, name) for name in _OWN_AXES}
        mapped = {name: None if value is None else function(value, _OWN_AXES[name]) for name, value in held.items()}
        return DensityMatrix(**mapped, weighting=self.weighting)

    def to(self, *args: Any, **kwargs: Any) -> DensityMatrix:
        """Move or cast like `Tensor.to`. A real dtype sets the precision; the state stays complex."""
        convert = _converter(self._held, args, kwargs)
        return self._map(lambda tensor, _: convert(tensor))

    def detach(self) -> DensityMatrix:
        return self._map(lambda tensor, _: tensor.detach())

    def __getitem__(self, index: Any) -> DensityMatrix:
        return self._map(lambda tensor, own_axes: _index_batch(tensor, index, own_axes))

    def __repr__(self) -> str:
        form = "dense" if self.kets is None else f"{self.kets.shape[-2]} kets"
        return f"DensityMatrix(shape={list(self.shape)}, {form}, dtype={self.dtype}, device={self.device})"


State = Tensor | ProductState | DensityMatrix

_OWN_AXES = {"kets": 2, "weights": 1, "mask": 1, "matrix": 2}


def register_state(cls: type, static: tuple[str, ...] = ()) -> None:
    """Make a dataclass a pytree. Static fields and absent tensors go in the context, so that every leaf is a tensor."""
    names = [field.name for field in dataclasses.fields(cls) if field.name not in static]

    def flatten(state: Any) -> tuple[list[Any], list[Any]]:
        present = [name for name in names if getattr(state, name) is not None]
        return [getattr(state, name) for name in present], [present, [getattr(state, name) for name in static]]

    def flatten_with_keys(state: Any) -> tuple[list[Any], list[Any]]:
        children, context = flatten(state)
        return [(pytree.GetAttrKey(name), child) for name, child in zip(context[0], children, strict=True)], context

    def unflatten(children: Any, context: list[Any]) -> Any:
        return cls(**dict(zip([*context[0], *static], [*children, *context[1]], strict=True)))

    name = f"qlayers.{cls.__name__}"
    pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
    torch.serialization.add_safe_globals([cls])


register_state(ProductState)
register_state(DensityMatrix, static=("weighting",))
