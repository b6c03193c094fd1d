"""Density matrices, held as weighted kets until a function asks for more."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from qlayers import autograd, checks, pure, windows
from qlayers.backends import reference
from qlayers.backends.operations import Operands, Weighting
from qlayers.batching import Batched, Mapper, broadcast, expand, known, reach, register_state
from qlayers.pure import EntangledState, ProductState, Pure, as_complex

__all__ = ["DensityMatrix", "EntangledState", "ProductState", "Pure", "State", "as_complex", "as_density"]

_UNSTATED: Any = None  # a weighting that becomes "trace"


@dataclass(eq=False, repr=False)
class DensityMatrix(Batched):
    """A batch of density matrices `[..., D, D]`, held as weighted kets until `to_dense` is called.

    `mix`, `from_state` and `from_dense` make one. Like a view, it shares memory with the tensors that it was made from.
    `a + b`, `a - b`, `w * a`, `a / w` and `sum` work, where w is a number or a tensor over the batch axes. They do not
    rescale the trace, and a sum turns dense when it would hold more than D kets.

    Example:
        >>> from qlayers.functional import mix
        >>> rho = mix(torch.eye(2))
        >>> rho
        DensityMatrix(shape=[2, 2], 2 kets, dtype=torch.complex64, device=cpu)
        >>> (0.5 * rho + 0.5 * mix(torch.ones(1, 2))).to_dense().real
        tensor([[0.5000, 0.2500],
                [0.2500, 0.5000]])
    """

    # One of three forms is present: kets with weights and a mask, a matrix, or tokens with the shares of each window.
    kets: Pure | None = None  # [..., L, D], of any length
    weights: Tensor | None = None  # [..., L]
    mask: Tensor | None = None  # [..., L]
    matrix: Tensor | None = None  # [..., D, D]
    weighting: Weighting = _UNSTATED
    tokens: DensityMatrix | None = None  # [..., L, D, D]
    shares: Tensor | None = None  # as in windows.py

    def __post_init__(self) -> None:
        if self.weighting is None:
            if self.kets is not None and self.weights is None and self.mask is None:
                raise TypeError(
                    "DensityMatrix(x) cannot tell matrices from kets; wrap matrices with DensityMatrix.from_dense(x), "
                    "or use mix(x) for tokens and DensityMatrix.from_state(x) for pure states"
                )
            self.weighting = "trace"
        # FSDP's mixed precision rebuilds a state that enters a module, with its real tensors cast down.
        if self.weights is not None:
            self.weights = _at_least_single(self.weights)
        if self.shares is not None:
            self.shares = _at_least_single(self.shares)

    @staticmethod
    def from_dense(rho: Tensor) -> DensityMatrix:
        """Wrap Hermitian matrices `[..., D, D]` as they are. The gradient that reaches `rho` is Hermitian."""
        checks.numbers("rho", rho, "[..., D, D]", 2)
        _check_square(rho)
        return DensityMatrix(matrix=as_complex(rho))

    @staticmethod
    def from_state(state: State) -> DensityMatrix:
        """Hold pure states `[..., D]` as ψψ† with unit ψ, `[..., D, D]`. A `DensityMatrix` comes back as it is."""
        return as_density("state", state)

    @property
    def _held(self) -> Tensor:
        if self.tokens is not None:
            return self.tokens._held
        held = self.kets if self.matrix is None else self.matrix
        assert held is not None
        return pure.held(held)

    @property
    def shape(self) -> torch.Size:
        if self.tokens is not None and self.shares is not None:
            return torch.Size((*self.shares.shape[:-1], *self.tokens.shape[-2:]))
        *batch, _, dim = (self._held if self.kets is None else self.kets).shape
        return torch.Size((*batch, dim, dim))

    @property
    def batch_shape(self) -> torch.Size:
        return self.shape[:-2]

    @property
    def num_kets(self) -> int | None:
        """How many kets make up each matrix, which bounds its rank; None if it is held dense."""
        if self.tokens is not None and self.shares is not None:
            each = self.tokens.num_kets
            return None if each is None else each * self.shares.shape[-1]
        return None if self.kets is None else self.kets.shape[-2]

    def to_dense(self) -> Tensor:
        """The matrices `[..., D, D]`, made with no outer product stored."""
        kets = self.kets
        if isinstance(kets, Tensor):
            return autograd.run("density", self._operands(kets), self.weighting)
        if self.matrix is not None:
            return (self.matrix + self.matrix.mH) / 2  # the same values, with a Hermitian gradient
        if kets is None:
            return self._without_windows(settle=True).to_dense()
        kets, weights = self._terms()
        return DensityMatrix(pure.unit_kets(kets), weights, weighting="given").to_dense()

    def weighted_kets(self) -> tuple[Tensor, Tensor]:
        """Unit kets `[..., R, D]` and weights `[..., R]` with ρ = Σ_r w_r ψ_r ψ_r†, unless `num_kets` is None.

        Padding has a weight of zero. Weights are negative only after a subtraction or a negative factor.
        """
        kets, weights = self._terms()
        return pure.unit_kets(kets), weights

    def trace(self) -> Tensor:
        """The traces, real `[...]`."""
        if self.tokens is not None and self.shares is not None:
            return windows.combine(self.tokens.trace().unsqueeze(-1), self.shares).squeeze(-1)
        if self.matrix is not None:
            return self.matrix.diagonal(0, -2, -1).real.sum(-1)
        return self._coefficients().sum(-1)

    def _operands(self, held: Tensor, vectors: Tensor | None = None) -> Operands:
        """What a kernel reads, checked again: `mix` has not seen a state that was built or altered by hand."""
        weights, mask = self.weights, self.mask
        if self.matrix is not None:
            _check_square(held)
        if not held.is_complex():
            held = as_complex(checks.numbers("kets", held, "[..., L, D]", 2))
        if weights is not None or mask is not None:
            tokens = held.shape[:-1]
            weights, mask = checks.weights(weights, tokens, held, self.weighting)[0], checks.mask(mask, tokens, held)
        return Operands(held, None, None, weights, mask, vectors)

    def _coefficients(self) -> Tensor:
        assert self.kets is not None
        sizes = pure.token_sizes(self.kets, self.mask, self.weighting)
        return reference.coefficients(sizes, self.weights, self.weighting)

    def _terms(self) -> tuple[Pure, Tensor]:
        """`weighted_kets`, with the kets left at their lengths and in their factors. No masked NaN is left."""
        if self.num_kets is None:
            raise ValueError("this DensityMatrix is held dense and has no kets; use .to_dense()")
        rho = self._without_windows()
        assert rho.kets is not None
        return pure.masked(rho.kets, rho.mask), rho._coefficients()

    def _without_windows(self, settle: bool = False) -> DensityMatrix:
        """The same matrices in one of the other two forms. With `settle`, dense if that is the smaller."""
        tokens, shares, count = self.tokens, self.shares, self.num_kets
        if tokens is None or shares is None:
            return self
        dim, length = self.shape[-1], shares.shape[-1]
        if count is None or (settle and known(count > dim)):
            summed = windows.combine(pure.parts(tokens.to_dense()).flatten(-3), shares)
            return DensityMatrix(matrix=torch.view_as_complex(summed.unflatten(-1, (dim, dim, 2)).contiguous()))
        kets, weights = tokens._terms()
        sequence, several = weights.shape, shares.ndim > weights.ndim

        def gather(x: Tensor, own: int) -> Tensor:
            x = windows.slide(expand(x, sequence, own), length, own + 1).flatten(-own - 2, -own - 1)
            return x.unsqueeze(-own - 2) if several else x

        weights = shares.unsqueeze(-1) * gather(weights, 0).unflatten(-1, (length, sequence[-1]))
        return from_terms(pure.map_factors(kets, lambda factor: gather(factor, 1)), weights.flatten(-2))

    def _settled(self) -> DensityMatrix:
        """The same matrices, dense if they are made of more than D kets."""
        count = self.num_kets
        return DensityMatrix(matrix=self.to_dense()) if count is not None and known(count > self.shape[-1]) else self

    def _transform(self, linear_map: Callable[[DensityMatrix], DensityMatrix]) -> DensityMatrix:
        """Apply a linear map, to each token once if there are windows."""
        if self.tokens is None:
            return linear_map(self)
        return DensityMatrix(tokens=linear_map(self.tokens), shares=self.shares)

    def _map(self, function: Mapper) -> DensityMatrix:
        def apply(value: Any, own: int) -> Any:
            if isinstance(value, Batched):  # its last batch axis is the tokens'
                return value._map(lambda x, inner: function(x, None if inner is None else inner + 1))
            return None if value is None else function(value, own)

        if self.tokens is not None and self.shares is not None:  # the batch then ends before the positions
            own = self.shares.ndim - len(self.tokens.batch_shape) + 1
            return DensityMatrix(tokens=apply(self.tokens, 0), shares=apply(self.shares, own))
        held = apply(self.kets, 2), apply(self.weights, 1), apply(self.mask, 1), apply(self.matrix, 2)
        return DensityMatrix(*held, self.weighting)

    def _map_batch(self, function: Callable[[Tensor, int], Tensor]) -> DensityMatrix:
        return Batched._map_batch(self._without_windows(), function)

    def __getitem__(self, index: Any) -> DensityMatrix:
        index = self._checked_index(index)
        if self.tokens is not None and self.shares is not None:
            before_positions = reach(index) < len(self.tokens.batch_shape)
            if before_positions and not any([item is Ellipsis for item in index]):
                return DensityMatrix(tokens=self.tokens[index], shares=self.shares[index])
        return Batched.__getitem__(self, index)

    def _checked_factor(self, factor: object) -> Tensor:
        """Return a factor as a real tensor that has every batch axis or none."""
        held, batch = self._held, self.batch_shape
        if isinstance(factor, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
            return torch.ones((), dtype=held.real.dtype, device=held.device) * cast(float, factor)
        if not isinstance(factor, Tensor) or factor.is_complex():
            kind = factor.dtype if isinstance(factor, Tensor) else type(factor).__name__
            raise TypeError(f"a DensityMatrix is scaled by a real number or tensor, got {kind}; see also evolve")
        if factor.ndim > 0:
            checks.same_device("the factor", factor, "the state", held)
        if factor.ndim == 1 and len(batch) != 1 and factor.shape[0] == 1:
            factor = factor.squeeze(0)
        if batch and factor.ndim not in (0, len(batch)):
            raise ValueError(
                f"the factor must be one number or have the batch axes {list(batch)} of the state (axes of one "
                f"broadcast), got {list(factor.shape)}; give it no axes for the matrix itself"
            )
        return factor.to(held.device, held.real.dtype)

    def __mul__(self, factor: Tensor | float) -> DensityMatrix:
        factor = self._checked_factor(factor)
        batch = broadcast("the factor and the state", factor.shape, self.batch_shape)
        if self.shares is not None and batch == tuple(self.batch_shape):
            return DensityMatrix(tokens=self.tokens, shares=self.shares * factor[..., None])
        rho = self._without_windows()
        if rho.matrix is not None:
            return DensityMatrix(matrix=rho.matrix * factor[..., None, None])
        kets, weights = rho._terms()
        return from_terms(kets, weights * factor[..., None])

    def __rmul__(self, factor: Tensor | float) -> DensityMatrix:
        return self.__mul__(factor)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch.compile hands over every operator that has a tensor on one side, and may swap the sides."""
        name = getattr(function, "__name__", "")
        if len(args) == 2 and not kwargs:
            rho, other = args if isinstance(args[0], DensityMatrix) else args[::-1]
            if name in ("mul", "mul_", "imul", "__mul__", "__rmul__", "__imul__"):
                return rho.__mul__(other)
            if name in (("div", "truediv", "itruediv") if rho is args[0] else ("__rdiv__", "__rtruediv__")):
                return rho.__truediv__(other)
        with torch._C.DisableTorchFunctionSubclass():  # anything else, such as a checkpoint, goes its usual way
            return function(*args, **(kwargs or {}))

    def __truediv__(self, divisor: Tensor | float) -> DensityMatrix:
        return self.__mul__(self._checked_factor(divisor).reciprocal())

    def __neg__(self) -> DensityMatrix:
        return self.__mul__(-1.0)

    def __add__(self, other: DensityMatrix | int) -> DensityMatrix:
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return self
        other = _summand(other)
        batch = check_pair("the left state", self, "the right state", other)
        left, right = self.num_kets, other.num_kets
        if left is None or right is None or known(left + right > self.shape[-1]):
            return DensityMatrix(matrix=self._matrices() + other._matrices())
        terms = self._terms(), other._terms()
        kets = join([kets for kets, _ in terms], lambda xs: torch.cat([expand(x, batch, 2) for x in xs], -2))
        return from_terms(kets, torch.cat([expand(weights, batch, 1) for _, weights in terms], -1))

    def __radd__(self, other: DensityMatrix | int) -> DensityMatrix:
        return self.__add__(other)

    def __sub__(self, other: DensityMatrix) -> DensityMatrix:
        return self.__add__(_summand(other).__neg__())

    def _matrices(self) -> Tensor:
        """`to_dense` for a result that is wrapped again, whose reader makes the gradient Hermitian."""
        return self.to_dense() if self.matrix is None else self.matrix

    def __repr__(self) -> str:
        count = self.num_kets
        form = "dense" if count is None else f"{count} ket{'' if count == 1 else 's'}"
        if self.tokens is not None:
            form += " in sliding windows"
        return f"DensityMatrix(shape={list(self.shape)}, {form}, dtype={self.dtype}, device={self.device})"


State = Tensor | ProductState | EntangledState | DensityMatrix

register_state(DensityMatrix, static=("weighting",))


def as_density(name: str, state: object) -> DensityMatrix:
    """Check for a state of any kind and hold it as a `DensityMatrix`. A bare tensor means kets."""
    if isinstance(state, DensityMatrix):
        return state
    kets = pure.map_factors(pure.as_pure(name, state), lambda factor: factor.unsqueeze(-2))
    return DensityMatrix(kets, weighting="trace")


def as_matrix_state(name: str, state: object) -> DensityMatrix:
    """`as_density` for a function that says nothing about a pure state, so that a bare tensor must be a mistake."""
    if isinstance(state, Tensor):
        raise TypeError(
            f"{name} is a bare tensor, which means kets; wrap matrices with DensityMatrix.from_dense({name}), "
            f"or kets with DensityMatrix.from_state({name})"
        )
    return as_density(name, state)


def check_pair(name: str, rho: DensityMatrix, other_name: str, other: DensityMatrix) -> tuple[int, ...]:
    """Check that two states share a dimension, device and precision, and return their common batch shape."""
    checks.compatible(other_name, other._held, name, rho._held)
    if rho.shape[-1] != other.shape[-1]:
        raise ValueError(
            f"{name} has the dimension {rho.shape[-1]} but {other_name} has {other.shape[-1]}; "
            "both must be states of one space"
        )
    return broadcast(f"{name} and {other_name}", rho.batch_shape, other.batch_shape)


def from_terms(kets: Pure, weights: Tensor, weighting: Weighting = "given") -> DensityMatrix:
    """Hold Σ_r w_r unit(ψ_r) unit(ψ_r)† for weights `[..., R]` and kets that broadcast to them."""
    if tuple(kets.shape[:-1]) != tuple(weights.shape):
        kets = pure.map_factors(kets, lambda factor: expand(factor, weights.shape, 1))
    return DensityMatrix(kets, weights, weighting=weighting)


def join(states: Sequence[Pure], combine: Callable[[list[Tensor]], Tensor]) -> Pure:
    """Concatenate or stack pure states, factor by factor if they are products of the same dimensions."""
    products = [state for state in states if isinstance(state, ProductState)]
    if len(products) < len(states) or any([state.dims != products[0].dims for state in products]):
        return combine([state if isinstance(state, Tensor) else pure.unit_kets(state) for state in states])
    factors = [[expand(factor, state.batch_shape, 1) for factor in state.factors] for state in products]
    return ProductState(tuple([combine([each[i] for each in factors]) for i in range(len(factors[0]))]))


def _check_square(rho: Tensor) -> None:
    shape = rho.shape
    if shape[-1] != shape[-2]:
        raise ValueError(f"rho must be square, [..., D, D], got {list(shape)}; for kets use mix")


def _at_least_single(value: Any) -> Any:
    half = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)  # a pytree may hold anything
    return value.float() if half else value


def _summand(other: object) -> DensityMatrix:
    if not isinstance(other, DensityMatrix):
        raise TypeError(
            f"a DensityMatrix is added to another DensityMatrix, got {type(other).__name__}; "
            "wrap matrices with DensityMatrix.from_dense, or pure states with DensityMatrix.from_state"
        )
    return other
