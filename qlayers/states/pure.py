"""Pure states: kets, products of kets and gated products, and what can be read from them without expanding them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qlayers.ops import formulas
from qlayers.ops.embedding.polar import POLAR
from qlayers.ops.kets.mixture_weights import MIXTURE_WEIGHTS
from qlayers.ops.kets.norms import NORMS
from qlayers.ops.kets.superpose import SUPERPOSE
from qlayers.runtime import checks
from qlayers.runtime.autograd import run, run_in_any_precision
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import (
    broadcast,
    contract,
    expand,
    known,
    kron,
    squared_modulus,
    squared_norm,
)
from qlayers.states.batched import Batched, Mapper, in_precision_of, keep, register_state


def as_complex(kets: Tensor) -> Tensor:
    """Kets as complex64, or as complex128 if they are in double precision."""
    if kets.dtype in (torch.complex64, torch.complex128):
        return kets
    return kets.to(torch.complex64) if kets.is_complex() else run_in_any_precision(POLAR, kets, None, None)


@dataclass(eq=False, repr=False)
class Composite(Batched):
    """A pure state of several subsystems. The batch axes of its factors are equally many, and broadcast."""

    factors: tuple[Tensor, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        """The dimension of each subsystem."""
        return tuple([factor.shape[-1] for factor in self.factors])

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size(broadcast("the factors", *[factor.shape[:-1] for factor in self.factors]))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.batch_shape, self._dim))

    @property
    def _dim(self) -> int:
        return math.prod(self.dims)

    @property
    def _held(self) -> Tensor:
        return self.factors[0]

    def __repr__(self) -> str:
        described = f"shape={list(self.shape)}, dims={self.dims}, dtype={self.dtype}, device={self.device}"
        return f"{self._NAME}({described})"


@register_state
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
        joint = self._intact().factors[0]
        for factor in self.factors[1:]:
            joint = kron(joint, factor)
        return joint

    def _map(self, function: Mapper) -> ProductState:
        return ProductState(tuple([function(factor, 1) for factor in self.factors]))


@register_state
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
        return unit_kets(kron(unit_kets(first), unit_kets(second)) * self._unit_gate())

    def _unit_gate(self) -> Tensor:
        return unit_kets(self.gate.flatten())

    def _transmitted(self) -> Tensor:
        """‖gate ⊙ x⊗y‖² for a unit gate and unit factors, `[...]`."""
        first, second = [squared_modulus(unit_kets(factor)) for factor in self.factors]
        gate = squared_modulus(self._unit_gate()).view(self.gate.shape)
        return (contract("...i,ij->...j", first, gate) * second).sum(-1)

    def _map(self, function: Mapper) -> EntangledState:
        return EntangledState(tuple([function(factor, 1) for factor in self.factors]), function(self.gate, None))


Pure = Tensor | ProductState | EntangledState


def as_pure(name: str, state: object, shape: str = "[..., D]", axes: int = 1) -> Pure:
    """Check for a pure state with at least `axes` axes, and make a real tensor complex."""
    if isinstance(state, Tensor):
        return as_complex(checks.kets(name, state, shape, axes))
    return as_vectors(name, state, shape, axes)


def as_tokens(name: str, state: object, shape: str, axes: int) -> Pure:
    """`as_pure`, but real kets stay real, for the operations that then do half the work."""
    if not isinstance(state, Tensor):
        return as_vectors(name, state, shape, axes)
    kets = checks.kets(name, state, shape, axes)
    return kets if kets.dtype is torch.complex64 or not kets.is_complex() else as_complex(kets)


def real_or_complex(kets: Tensor) -> Tensor:
    """Kets in at least single precision."""
    return kets if kets.is_complex() else in_precision_of(kets, kets)


def kept_tokens(state: Pure) -> Pure:
    """`keep` what `as_tokens` gave. Real kets are copied, so their state outlives a change in place."""
    if not isinstance(state, Tensor) or state.is_complex():
        return keep(state)
    return state.to(torch.promote_types(state.dtype, torch.float32), memory_format=torch.contiguous_format, copy=True)


def as_vectors(name: str, state: object, shape: str, axes: int) -> Pure:
    """`as_pure` for kets that nobody would take for a density matrix."""
    if isinstance(state, (ProductState, EntangledState)):
        if state.factors[0].ndim < axes:
            raise ValueError(f"{name} must have the shape {shape}, got {list(state.shape)}; add the missing axis")
        plain = all([factor.is_complex() for factor in state._intact().factors])  # as it is unless built by hand
        return state if plain else state._map(lambda x, _: as_complex(x))
    if isinstance(state, Batched):
        raise TypeError(f"{name} must be a pure state (kets, a ProductState or an EntangledState), got {state!r}")
    return as_complex(checks.numbers(name, state, shape, axes))


def held(state: Tensor | Batched) -> Tensor:
    """A tensor that has the state's dtype and device."""
    return state if isinstance(state, Tensor) else state._held


def map_factors(state: Pure, function: Callable[[Tensor], Tensor]) -> Pure:
    """Apply a function to a ket, or to each factor of a composite state."""
    if isinstance(state, Tensor):
        return function(state)
    return state._map(lambda x, own: x if own is None else function(x))


def unit_kets(state: Pure) -> Tensor:
    """Any pure state as unit complex kets `[..., D]`."""
    if isinstance(state, EntangledState):
        return state.to_dense()
    if isinstance(state, ProductState):
        return written_out(unit_factors(state))
    if state.dtype == torch.complex128:  # also while a float32 back end is forced
        return formulas.unit(state)
    return run(SUPERPOSE, state.unsqueeze(-2), None, None, None, "given")


def unit_factors(state: Pure) -> Pure:
    """Any pure state at length one, still in its factors."""
    return state if isinstance(state, EntangledState) else map_factors(state, unit_kets)


def written_out(state: Pure) -> Tensor:
    """Any pure state as kets `[..., D]` of its own length."""
    return state if isinstance(state, Tensor) else state.to_dense()


def masked(state: Pure, mask: Tensor | None) -> Pure:
    """Zero the kets or factors that no counting token reads, so that a NaN in them goes no further."""
    if mask is None:
        return state

    def clear(factor: Tensor) -> Tensor:
        shared = [axis for axis in range(mask.ndim) if known(factor.shape[axis] == 1)]
        return formulas.under_mask(factor, mask.any(shared, keepdim=True) if shared else mask)

    return map_factors(state, clear)


def is_zero(state: Pure) -> Tensor:
    """Which states are padding, `[...]`. A NaN is not."""
    if isinstance(state, ProductState):
        zero = is_zero(state.factors[0])
        for factor in state.factors[1:]:
            zero = zero | is_zero(factor)
        return zero
    size = _norm(state.detach()) if isinstance(state, Tensor) else state.detach()._transmitted()
    return size < torch.finfo(size.dtype).tiny


def _norm(state: Pure) -> Tensor:
    if isinstance(state, EntangledState):
        return (~is_zero(state)).to(state.gate.real.dtype)
    if isinstance(state, ProductState):
        norm = _norm(state.factors[0])
        for factor in state.factors[1:]:
            norm = norm * _norm(factor)
        return norm
    return run_in_any_precision(NORMS, as_complex(state), None)


def token_sizes(state: Pure, mask: Tensor | None, weighting: str) -> Tensor:
    """What `formulas.coefficients` needs of each token: zero for padding, else its norm or, if that will do, one."""
    if isinstance(state, Tensor):
        return run_in_any_precision(NORMS, state if weighting == "norm" else state.detach(), mask)
    padding = is_zero(state) if mask is None else is_zero(state) | ~mask
    dtype = held(state).real.dtype
    if weighting != "norm":
        return (~padding).to(dtype)
    return torch.where(padding, 0, _norm(masked(state, mask)).clamp_min(torch.finfo(dtype).tiny))


def _squared_length(state: Pure) -> Tensor:
    if isinstance(state, ProductState):
        return math.prod([squared_norm(factor) for factor in state.factors[1:]], start=squared_norm(state.factors[0]))
    return squared_norm(state) if isinstance(state, Tensor) else _norm(state)


def rows(kets: Pure, weights: Tensor | None, mask: Tensor | None) -> tuple[Pure, Tensor]:
    """Kets whose lengths count and their weights, both zero under the mask."""
    if weights is None:
        weights = torch.ones(kets.shape[:-1], dtype=held(kets).real.dtype, device=kets.device)
    return masked(kets, mask), weights if mask is None else torch.where(mask, weights, 0)


def terms(kets: Pure, weights: Tensor | None, mask: Tensor | None, weighting: str) -> tuple[Pure, Tensor]:
    """The kets of a mixture with no masked NaN left, and the coefficients that they have at length one."""
    if weighting != "length":
        return masked(kets, mask), run_in_any_precision(
            MIXTURE_WEIGHTS, token_sizes(kets, mask, weighting), weights, weighting
        )
    kets, weights = rows(kets, weights, mask)
    return kets, weights * _squared_length(kets)


def join(states: Sequence[Pure], combine: Callable[[list[Tensor]], Tensor]) -> Pure:
    """Concatenate or stack pure states, factor by factor if they are products of the same dimensions."""
    products = [state for state in states if isinstance(state, ProductState)]
    if len(products) < len(states) or any([state.dims != products[0].dims for state in products]):
        return combine([written_out(state) for state in states])
    factors = [[expand(factor, state.batch_shape, 1) for factor in state.factors] for state in products]
    return ProductState(tuple([combine([each[i] for each in factors]) for i in range(len(factors[0]))]))


def common_blocks(first: Sequence[int], second: Sequence[int]) -> list[tuple[slice, slice]]:
    """Cut two factorisations of one dimension into the most blocks of neighbouring factors that are equally large."""
    blocks = []
    start = other_start = 0
    for end in range(1, len(first)):
        for other_end in range(other_start + 1, len(second)):
            if math.prod(first[start:end]) == math.prod(second[other_start:other_end]):
                blocks.append((slice(start, end), slice(other_start, other_end)))
                start, other_start = end, other_end
                break
    return [*blocks, (slice(start, None), slice(other_start, None))]


def product_of(factors: Sequence[Tensor]) -> Tensor | ProductState:
    return factors[0] if len(factors) == 1 else ProductState(tuple(factors))


def block_by_block(function: Callable[..., Tensor], first: Pure, second: Pure) -> Tensor | None:
    """The product of a function of two states over their common blocks; None unless both split into several."""
    if not (isinstance(first, ProductState) and isinstance(second, ProductState)):
        return None
    blocks = common_blocks(first.dims, second.dims)
    if len(blocks) < 2:
        return None
    total, *others = [
        function(product_of(first.factors[ours]), product_of(second.factors[theirs])) for ours, theirs in blocks
    ]
    for other in others:
        total = total * other
    return total
