"""Pure states: kets, products of kets and gated products, and what can be read from them without expanding them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qlayers import _torch
from qlayers.ops import formulas
from qlayers.ops.embedding.polar import POLAR
from qlayers.ops.kets.normalize import NORMALIZE
from qlayers.ops.kets.norms import NORMS
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.programs import run_in_any_precision
from qlayers.runtime.tensors import broadcast, expand, kron, may_hold
from qlayers.states.aliasing import keep, tracks_gradients, versions_of
from qlayers.states.base import Batched, over_batch

Self = TypeVar("Self", bound="Composite")
_FULL = (torch.complex64, torch.float32, torch.complex128, torch.float64)
_LONGEST = 40.0  # a product that is written out has a length between 2 to the minus and to the plus this


def widened(tensor: Tensor) -> Tensor:
    """Real or complex numbers in at least single precision."""
    return tensor if tensor.dtype in _FULL else tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)


def as_complex(kets: Tensor) -> Tensor:
    """Kets as complex64, or as complex128 if they are in double precision."""
    return widened(kets) if kets.is_complex() else run_in_any_precision(POLAR, kets, None, None)


@dataclass(eq=False, repr=False)
class Composite(Batched):
    """A pure state of several subsystems. The batch axes of its factors are equally many, and broadcast."""

    factors: tuple[Tensor, ...]
    _stacked = None  # the factors, and the one tensor `[..., sites, D_i]` of which they are views

    def __post_init__(self) -> None:
        if not is_dynamo_compiling():  # which has no counts; there `keep` copies
            self._shared = versions_of(self._tensors if isinstance(self.factors, (tuple, list)) else ())
            self._checkpoint = None if torch.is_grad_enabled() else _torch.reentrant_checkpoint()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._intact()).items() if not name.startswith("_")}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.__post_init__()

    @property
    def dims(self) -> tuple[int, ...]:
        """The dimension of each subsystem."""
        return tuple([factor.shape[-1] for factor in self.factors])

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size(broadcast("the factors", *[factor.shape[:-1] for factor in self.factors]))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.batch_shape, checks.fits_an_axis(self._dim)))

    @property
    def _dim(self) -> int:
        return math.prod(self.dims)

    @property
    def _held(self) -> Tensor:
        return self.factors[0]

    def _with_factors(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function to each factor. Under no_grad the result sends no gradient."""
        state = self._intact() if tracks_gradients() else self.detach()
        return dataclasses.replace(state, factors=tuple([function(factor) for factor in state.factors]))

    def __getitem__(self: Self, index: Any) -> Self:
        index, batch = self._checked_index(index), self.batch_shape
        return self._with_factors(lambda factor: over_batch(factor, batch)[index])

    def reshape(self: Self, *batch: Any) -> Self:
        """The same states over other batch axes, as for a tensor."""
        shape, old = self._checked_batch(batch), self.batch_shape
        return self._with_factors(lambda factor: over_batch(factor, old).reshape(*shape, factor.shape[-1]))

    def unbind(self: Self, dim: int = 0) -> tuple[Self, ...]:
        """Split along a batch axis. In a loop over time its backward pass is cheaper than that of indexing."""
        axis, batch = self._checked_axis(dim), self.batch_shape
        whole = self._with_factors(lambda factor: over_batch(factor, batch))
        pieces = zip(*[factor.unbind(axis) for factor in whole.factors], strict=True)
        return tuple([dataclasses.replace(whole, factors=factors) for factors in pieces])

    def __repr__(self) -> str:
        shape = [*self.batch_shape, self._dim]
        return f"{self._NAME}(shape={shape}, dims={self.dims}, dtype={self.dtype}, device={self.device})"


def _registered(cls: type[Self]) -> type[Self]:
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten(state: Composite) -> tuple[list[Any], list[Any]]:
        return [getattr(state._intact(), name) for name in names], [names]

    _torch.register_pytree(cls, f"qlayers.{cls.__name__}", flatten, lambda children, _: cls(*children))
    torch.serialization.add_safe_globals([cls])
    return cls


@_registered
@dataclass(eq=False, repr=False)
class ProductState(Composite):
    """The pure state x ⊗ y ⊗ ..., held as its `.factors`. `tensor_product` makes one.

    Its shape is that of the ket, `[..., D1 * D2 * ...]`.

    Example:
        >>> from qlayers.functional import tensor_product
        >>> tensor_product(torch.ones(5, 2), torch.ones(5, 3))
        ProductState(shape=[5, 6], dims=(2, 3), dtype=torch.complex64, device=cpu)
    """

    _NAME = "ProductState"

    @entry
    def to_dense(self) -> Tensor:
        """The ket `[..., D1 * D2 * ...]`, first factor slowest, as in `torch.kron`."""
        return as_complex(_kron_of([widened(factor) for factor in self._intact().factors]))

    @property
    def _tensors(self) -> tuple[Any, ...]:
        return tuple(self.factors)

    def _converted(self, function: Callable[[Tensor], Tensor]) -> ProductState:
        return ProductState(tuple([function(factor) for factor in self._intact().factors]))


def _kron_of(factors: Sequence[Tensor]) -> Tensor:
    joint = factors[0].clone() if len(factors) == 1 else factors[0]
    for factor in factors[1:]:
        joint = kron(joint, factor)
    return joint


@_registered
@dataclass(eq=False, repr=False)
class EntangledState(Composite):
    """The pure state unit(gate ⊙ x⊗y), held as its two `.factors` and its `.gate`. `entangle` makes one.

    Its shape is that of the ket, `[..., D1 * D2]`.

    Example:
        >>> from qlayers.functional import entangle
        >>> entangle(torch.ones(5, 2), torch.ones(5, 2), torch.eye(2))
        EntangledState(shape=[5, 4], dims=(2, 2), dtype=torch.complex64, device=cpu)
    """

    gate: Tensor  # [D1, D2]
    _NAME = "EntangledState"

    @entry
    def to_dense(self) -> Tensor:
        """The unit ket `[..., D1 * D2]`, first factor slowest; zero where the gate lets nothing through."""
        first, second = self._intact().factors
        return unit_kets(kron(normalised(first), normalised(second)) * normalised(self.gate.flatten()))

    @property
    def _tensors(self) -> tuple[Any, ...]:
        return *self.factors, self.gate

    def _converted(self, function: Callable[[Tensor], Tensor]) -> EntangledState:
        return EntangledState(tuple([function(factor) for factor in self._intact().factors]), function(self.gate))


Pure = Tensor | ProductState | EntangledState


def as_pure(name: str, state: object, shape: str = "[..., D]", axes: int = 1) -> Pure:
    """Check for a pure state with at least `axes` axes. Real kets stay real."""
    return (
        widened(checks.kets(name, state, shape, axes))
        if isinstance(state, Tensor)
        else as_vectors(name, state, shape, axes)
    )


def as_vectors(name: str, state: object, shape: str, axes: int) -> Pure:
    """`as_pure` for kets that nobody would take for a density matrix."""
    if not isinstance(state, Batched):
        return widened(checks.numbers(name, state, shape, axes))
    if not isinstance(state, (ProductState, EntangledState)):
        raise TypeError(f"{name} must be a pure state (kets, a ProductState or an EntangledState), got {state!r}")
    first, *others = state._intact()._tensors
    if first.ndim < axes:
        raise ValueError(f"{name} must have the shape {shape}, got {list(state.shape)}; add the missing axis")
    if all([x.dtype is first.dtype and x.device == first.device for x in others]) and first.dtype in _FULL:
        return state
    for other in others:  # the state may have been built by hand
        checks.compatible("a factor", checks.numbers("a factor", other, "[..., D]", 1), "another", first)
    return state._converted(widened)


def kept(state: Any) -> Any:
    """A pure state that may be made part of a composite one that outlives the call."""
    if isinstance(state, Tensor):
        return keep(state, [])
    return state if tracks_gradients() else state.detach()


def held(state: Tensor | Batched) -> Tensor:
    """A tensor that has the state's precision and device."""
    return state if isinstance(state, Tensor) else state._held


def dim_of(state: Tensor | Batched) -> int:
    return state.shape[-1] if isinstance(state, Tensor) else state._dim


def batch_of(state: Tensor | Batched) -> torch.Size:
    return state.shape[:-1] if isinstance(state, Tensor) else state.batch_shape


def map_factors(state: Pure, function: Callable[[Tensor], Tensor]) -> Pure:
    """Apply a function to a ket, or to each factor of a composite state."""
    return function(state) if isinstance(state, Tensor) else state._with_factors(function)


def normalised(kets: Tensor) -> Tensor:
    """Kets at length one, real if they are."""
    return run_in_any_precision(NORMALIZE, widened(kets), None)[0]


def unit_kets(state: Pure) -> Tensor:
    """Any pure state as unit complex kets `[..., D]`."""
    return as_complex(normalised(state)) if isinstance(state, Tensor) else unit_factors(state).to_dense()


def unit_factors(state: Pure) -> Pure:
    """Any pure state at length one, still in its factors."""
    return state if isinstance(state, EntangledState) else map_factors(state, normalised)


def written_out(state: Pure) -> Tensor:
    """Any pure state as kets `[..., D]` of its own length, or of the nearest that neither vanishes nor overflows."""
    if not isinstance(state, ProductState):
        return state if isinstance(state, Tensor) else state.to_dense()
    sizes = [run_in_any_precision(NORMS, factor.detach(), None) for factor in state.factors]
    lengths, count = torch.stack(torch.broadcast_tensors(*sizes)), len(sizes)
    exponents = torch.where(lengths > 0, lengths, 1).log2()
    if not may_hold(exponents.abs().sum(0) > _LONGEST):
        return _kron_of(state.factors)
    # Powers of two move length between the factors, and drop what is too much, without any rounding.
    exponents = exponents.round()
    shifts = torch.cat([exponents.sum(0, True).clamp(-_LONGEST, _LONGEST), torch.zeros_like(exponents[1:])]) - exponents
    halves = (shifts / 2).floor().exp2().unsqueeze(-1), (shifts / 2).ceil().exp2().unsqueeze(-1)
    return _kron_of([state.factors[i] * halves[0][i] * halves[1][i] for i in range(count)])


def masked(state: Pure, mask: Tensor | None) -> Pure:
    """Zero the kets or factors that the mask leaves out, so that a NaN in them goes no further."""
    return state if mask is None else map_factors(state, lambda factor: formulas.under_mask(factor, mask))


def join(states: Sequence[Pure], combine: Callable[[list[Tensor]], Tensor]) -> Pure:
    """Concatenate or stack pure states, factor by factor if they are products of the same dimensions."""
    products = [state for state in states if isinstance(state, ProductState)]
    if len(products) < len(states) or any([state.dims != products[0].dims for state in products]):
        return combine([written_out(state) for state in states])
    factors = [[expand(factor, state.batch_shape, 1) for factor in state.factors] for state in products]
    return ProductState(tuple([combine([each[i] for each in factors]) for i in range(len(factors[0]))]))


def product_of(factors: Sequence[Tensor]) -> Tensor | ProductState:
    return factors[0] if len(factors) == 1 else ProductState(tuple(factors))
