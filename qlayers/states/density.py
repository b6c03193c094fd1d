"""`DensityMatrix`: what users see of every form, and the answers that a form need not give itself."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from qlayers import _torch, states
from qlayers.ops.linalg.pack import PACK
from qlayers.ops.measure.measure_matrix_projectors import MEASURE_MATRIX
from qlayers.runtime import checks
from qlayers.runtime.autograd import run, run_in_any_precision
from qlayers.runtime.entry import entry
from qlayers.runtime.repeats import read_once
from qlayers.runtime.tensors import broadcast, expand, known, may_hold, parts, plus, times, trace_of
from qlayers.states import born, pure
from qlayers.states.batched import Batched, copy_of, keep
from qlayers.states.pure import ProductState, Pure, as_complex


@dataclass(eq=False, repr=False, init=False)
class DensityMatrix(Batched):
    """A batch of density matrices `[..., D, D]`, held as weighted kets until `to_dense` is called.

    `mix`, `from_state`, `from_factors` and `from_dense` make one. It shares memory with the tensors that it was made
    from, and raises if it is read after one of them was changed in place. `a + b`, `a - b`, `w * a`, `a / w` and `sum`
    work, where w is a number or a tensor over the batch axes. They do not rescale the trace, zero over zero is zero,
    and a sum turns dense when it would hold more than D kets.

    Example:
        >>> from qlayers.functional import mix
        >>> rho = mix(torch.eye(2))
        >>> rho
        DensityMatrix(shape=[2, 2], 2 kets, dtype=torch.complex64, device=cpu)
        >>> (0.5 * rho + 0.5 * mix(torch.ones(1, 2))).to_dense().real
        tensor([[0.5000, 0.2500],
                [0.2500, 0.5000]])
    """

    _NAME = "DensityMatrix"
    _is_table = False  # set on the states of a frozen table, whose outcomes are worth keeping

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "DensityMatrix(x) cannot tell matrices from kets; wrap matrices with DensityMatrix.from_dense(x), "
            "or use mix(x) for tokens and DensityMatrix.from_state(x) for pure states"
        )

    @staticmethod
    @entry
    def from_dense(rho: Tensor) -> DensityMatrix:
        """Hold the Hermitian parts (m + m†) / 2 of matrices `[..., D, D]`, with no copy and no other check."""
        shape = checks.numbers("rho", rho, "[..., D, D]", 2).shape
        if shape[-1] != shape[-2]:
            raise ValueError(f"rho must be square, [..., D, D], got {list(shape)}; for kets use mix")
        return states.Dense(keep(as_complex(rho)))

    @staticmethod
    @entry
    def from_state(state: Pure | DensityMatrix) -> DensityMatrix:
        """Hold pure states `[..., D]` as ψψ† with unit ψ, `[..., D, D]`. A `DensityMatrix` comes back as it is."""
        return as_density("state", state, lasting=True)

    @staticmethod
    @entry
    def from_factors(rows: Pure) -> DensityMatrix:
        """Hold Σ_r x_r x_r† for real or complex rows `[..., R, D]`, the B Bᵀ of word-matrix models, `[..., D, D]`.

        Here lengths count: nothing is normalised, and the trace is Σ_r ‖x_r‖².

        Example:
            >>> DensityMatrix.from_factors(torch.tensor([[1.0, 2.0], [0.0, 1.0]])).to_dense().real
            tensor([[1., 2.],
                    [2., 5.]])
        """
        real = isinstance(rows, Tensor) and not rows.is_complex()
        check = checks.numbers if real else pure.as_vectors  # a root of a matrix may look like a state itself
        return states.WeightedKets(keep(check("rows", rows, "[..., R, D]", 2)), None, None, "length")

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    @property
    def batch_shape(self) -> torch.Size:
        return self.shape[:-2]

    @property
    def _dim(self) -> int:
        return self.shape[-1]

    @property
    def num_kets(self) -> int | None:
        """How many kets make up each matrix, which bounds its rank; None if it is held dense."""
        return None

    @entry
    def to_dense(self) -> Tensor:
        """The matrices `[..., D, D]`, made with no outer product stored."""
        return self._intact()._to_dense()

    @entry
    def weighted_kets(self) -> tuple[Tensor, Tensor]:
        """Unit kets `[..., R, D]` and weights `[..., R]` with ρ = Σ_r w_r ψ_r ψ_r†, unless `num_kets` is None.

        Padding has a weight of zero. Weights are negative only after a subtraction or a negative factor.
        """
        kets, weights = self._intact()._terms()
        return expand(pure.unit_kets(kets), weights.shape, 1), weights

    @entry
    def trace(self) -> Tensor:
        """The traces, real `[...]`."""
        return self._intact()._trace()

    # A form gives `shape`, `_held`, `_map` and `_to_dense`, and with `num_kets` also `_rows`. It may override any of
    # the methods below to be faster.

    def _to_dense(self) -> Tensor:
        raise NotImplementedError

    def _rows(self) -> tuple[Pure, Tensor]:
        """Rows and weights `[..., R]` with ρ = Σ_r w_r x_r x_r†. The rows broadcast, and hold no masked NaN."""
        raise ValueError("this DensityMatrix is held dense and has no kets; use .to_dense()")

    def _terms(self) -> tuple[Pure, Tensor]:
        """Like `_rows`, for a reader that scales the kets to length one."""
        return pure.terms(*self._rows(), None, "length")

    def _matrices(self) -> Tensor:
        """Matrices whose Hermitian parts are the state. They serve a linear map whose result is wrapped again."""
        return self._to_dense()

    def _packed(self) -> Tensor:
        """Re ρ + Im ρ, `[..., D, D]`."""
        return run_in_any_precision(PACK, self._matrices())

    def _trace(self) -> Tensor:
        return trace_of(self._matrices())

    @property
    def _is_true(self) -> bool:
        """Whether by its making each matrix is positive and of trace one, or zero."""
        return False

    def _size(self) -> Tensor | None:
        """The traces, to which rounding is relative; None for a true state."""
        return None if self._is_true else self.detach()._trace()

    def _measure(self, vectors: Tensor | ProductState) -> Tensor:
        plain = born.plain_vectors(vectors)
        return read_once(lambda matrices: run(MEASURE_MATRIX, matrices, plain), [self._matrices()], 2)

    def _measure_largest(self, vectors: Tensor | ProductState, over: Tensor) -> Tensor:
        """The maximum along the last axis of a mask over the first batch axes."""
        mask = over[(..., *[None] * (len(self.batch_shape) - over.ndim))].expand(self.batch_shape)
        return born.largest(self._cleared(mask)._measure(vectors), over)

    @property
    def _table(self) -> DensityMatrix | None:
        """The states of a frozen table, if this one pools them. `_pool_outcomes` then takes their outcomes."""
        return None

    def _pool_outcomes(self, outcomes: Tensor) -> Tensor:
        raise NotImplementedError

    def _pool_largest(self, outcomes: Tensor, over: Tensor) -> Tensor:
        return born.largest(self._pool_outcomes(outcomes), over)

    def _pulled_back(self, observables: Tensor | DensityMatrix) -> tuple[DensityMatrix, Tensor | DensityMatrix]:
        """A state and observables `[G, D, D]` with the same expectation values, which may be cheaper to take."""
        return self, observables

    def _mapped(self, kraus: Tensor) -> DensityMatrix:
        """After a channel `[K, D_out, D]`. It holds copies, so it outlives any change of what it was made from."""
        return states.Mapped(self._map(lambda x, _: copy_of(x)), kraus.clone())

    def _read(self, reader: Callable[[DensityMatrix], Tensor]) -> Tensor:
        """Apply a linear function that gives real `[..., F]`."""
        return reader(self)

    def _transform(self, linear_map: Callable[[DensityMatrix], DensityMatrix], keeps_rank: bool) -> DensityMatrix:
        """Apply a linear map of states. One that `keeps_rank` makes one ket of each ket."""
        return linear_map(keep(self))

    def _unpooled(self) -> DensityMatrix:
        """The same state, with each matrix held by itself."""
        return self

    def _settled(self) -> DensityMatrix:
        """The same state, dense if it is made of more than D kets."""
        count = self.num_kets
        return (
            states.Dense(self._to_dense(), hermitian=True)
            if count is not None and known(count > self.shape[-1])
            else self
        )

    def _scaled(self, factor: Tensor) -> DensityMatrix:
        if self.num_kets is None:
            return states.Dense(times(self._matrices(), factor[..., None, None]))
        rows, weights = self._rows()
        return states.weighted.from_rows(rows, weights * factor[..., None])

    def _cleared(self, mask: Tensor) -> DensityMatrix:
        """Zero the matrices that a mask `[...]` leaves out."""
        if self.num_kets is None:
            return states.Dense(torch.where(mask[..., None, None], self._matrices(), 0))
        return states.weighted.from_rows(*self._rows())._cleared(mask)

    def _label(self) -> str:
        count = self.num_kets
        return "dense" if count is None else f"{count} ket{'' if count == 1 else 's'}"

    def _magnitude(self) -> Tensor:
        """How large each matrix is, `[...]`, in a way that no terms of opposite sign can cancel."""
        held = self.detach()
        if held.num_kets is not None:
            return held._terms()[1].abs().sum(-1)
        return parts(held._matrices()).abs().sum((-3, -2, -1)) / max(2 * self.shape[-1], 1)

    def _checked_factor(self, factor: object) -> Tensor:
        """Return a factor as a real tensor that has every batch axis or none."""
        held, batch = self._intact()._held, self.batch_shape
        if isinstance(factor, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
            return torch.ones((), dtype=held.real.dtype, device=held.device) * cast(float, factor)
        if not isinstance(factor, Tensor) or factor.is_complex():
            kind = factor.dtype if isinstance(factor, Tensor) else getattr(factor, "_NAME", type(factor).__name__)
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
        broadcast("the factor and the state", factor.shape, batch)
        return factor.to(held.device, held.real.dtype)

    @entry
    def __mul__(self, factor: Tensor | float) -> DensityMatrix:
        return keep(self)._scaled(self._checked_factor(factor))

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
        return _torch.call_as_usual(function, args, kwargs)  # anything else, such as a checkpoint

    @entry
    def __truediv__(self, divisor: Tensor | float) -> DensityMatrix:
        checked = self._checked_factor(divisor)
        tiny = torch.finfo(checked.dtype).tiny
        if not (isinstance(divisor, (int, float)) and divisor != 0) and may_hold(zero := checked.abs() < tiny):
            checked = torch.where(zero & (self._magnitude() < tiny), torch.inf, checked)  # an impossible outcome
        return keep(self)._scaled(checked.reciprocal())

    def __neg__(self) -> DensityMatrix:
        return self.__mul__(-1.0)

    @entry
    def __add__(self, other: DensityMatrix | int) -> DensityMatrix:
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return keep(self)
        other = _summand(other)
        batch = check_pair("the left state", self._intact(), "the right state", other)
        left, right = self.num_kets, other.num_kets
        if left is None or right is None or known(left + right > self.shape[-1]):
            return states.Dense(plus(self._matrices(), other._matrices()))
        terms = self._rows(), other._rows()
        rows = pure.join([rows for rows, _ in terms], lambda xs: torch.cat([expand(x, batch, 2) for x in xs], -2))
        return states.weighted.from_rows(rows, torch.cat([expand(weights, batch, 1) for _, weights in terms], -1))

    def __radd__(self, other: DensityMatrix | int) -> DensityMatrix:
        return self.__add__(other)

    def __sub__(self, other: DensityMatrix) -> DensityMatrix:
        return self.__add__(_summand(other).__neg__())

    def __repr__(self) -> str:
        return f"DensityMatrix(shape={list(self.shape)}, {self._label()}, dtype={self.dtype}, device={self.device})"


def as_density(name: str, state: object, lasting: bool = False) -> DensityMatrix:
    """Check for a state of any kind and hold it as a `DensityMatrix`, which if `lasting` may outlive the call."""
    if isinstance(state, DensityMatrix):
        return keep(state._intact()) if lasting else state._intact()
    kets = pure.as_pure(name, state)
    return states.WeightedKets(pure.map_factors(keep(kets) if lasting else kets, lambda factor: factor.unsqueeze(-2)))


def as_matrix_state(name: str, state: object) -> DensityMatrix:
    """`as_density` for a function that says nothing about a pure state, so that a bare tensor must be a mistake."""
    if isinstance(state, Tensor):
        raise TypeError(
            f"{name} is a bare tensor, which means kets; wrap matrices with DensityMatrix.from_dense({name}), "
            f"or kets with DensityMatrix.from_state({name})"
        )
    return as_density(name, state)


def as_state(name: str, state: object) -> Pure | DensityMatrix:
    """Check for a state of any kind, and leave a pure one pure."""
    return state._intact() if isinstance(state, DensityMatrix) else pure.as_pure(name, state)


def check_pair(name: str, rho: DensityMatrix, other_name: str, other: DensityMatrix) -> tuple[int, ...]:
    """Check that two states share a dimension, device and precision, and return their common batch shape."""
    checks.compatible(other_name, other._held, name, rho._held)
    if rho._dim != other._dim:
        raise ValueError(
            f"{name} has the dimension {rho.shape[-1]} but {other_name} has {other.shape[-1]}; "
            "both must be states of one space"
        )
    return broadcast(f"{name} and {other_name}", rho.batch_shape, other.batch_shape)


def _summand(other: object) -> DensityMatrix:
    if not isinstance(other, DensityMatrix):
        raise TypeError(
            f"a DensityMatrix is added to another DensityMatrix, got {type(other).__name__}; "
            "wrap matrices with DensityMatrix.from_dense, or pure states with DensityMatrix.from_state"
        )
    return other._intact()
