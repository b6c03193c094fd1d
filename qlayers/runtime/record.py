"""The record of a fused operation. Checks, buffers, autograd, `torch.ops`, the planner and the tests all read it.

Axes are written as in "... tokens dim". The dots stand for any batch axes, which a back end reads as one, of the size
`batch`; they are the same in every tensor that has them. An axis is a name, a number, or a product such as "2*dim".
A size that only an absent operand has is one.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlayers.backends import Call

DOUBLE = (torch.float64, torch.complex128)
Sizes = Mapping[str, int]
Draw = Callable[[Sequence[int], torch.dtype, Sizes, torch.Generator], Tensor]


def normal(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, dtype=dtype, generator=generator)


def _as_they_are(sizes: Sizes, options: tuple[Any, ...]) -> tuple[Sizes, tuple[Any, ...]]:
    return sizes, options


class Operand(NamedTuple):
    axes: str
    dtypes: tuple[torch.dtype, ...]  # those that kernels read; in double precision the formula serves the others
    optional: bool = False
    like: str | None = None  # an earlier operand that it needs, and whose dtype it must share
    draw: Draw = normal  # makes a sample
    strided: bool = False  # [batch, rows, columns] that is read where it lies, if that is by rows or by columns
    unless: str | None = None  # an option's value under which it is left out


class Buffer(NamedTuple):
    axes: str
    dtype: torch.dtype | Callable[[torch.dtype], torch.dtype]  # or a function of the first operand's
    for_backward: bool = False  # a result is then saved, and any other buffer is made only when training


class Work(NamedTuple):
    """What the forward and backward pass together must do. `plan` knows what each unit costs on each device."""

    multiply_adds: float  # real ones, in matrix products
    entries: float  # of the largest things that are made for each state
    shared_entries: float  # of those that are made once for the batch
    rows: float  # kets and other rows that are handled one by one
    calls: float = 1


@dataclass(frozen=True, eq=False)
class Operation:
    """Its arguments are the operands and then the options, in their order here."""

    name: str
    formula: Callable[..., Any]  # plain torch, which defines the results: any device, any order of derivative
    operands: Mapping[str, Operand]
    results: Mapping[str, Buffer]
    options: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # every text it takes, or sample numbers
    kept: Mapping[str, Buffer] = field(default_factory=dict)  # what they hold is each back end's own affair
    work: Callable[..., Work] | None = None  # of the sizes, for an operation that has a rival algebra
    # Passes in plain torch, where those beat autograd through the formula. This forward pass serves where no kernel
    # does. This backward pass always serves, and returns the operands' gradients.
    forward: Callable[[Call], None] | None = None
    backward: Callable[[Call], Sequence[Tensor | None]] | None = None
    follows_precision: bool = True  # whether its results depend on autocast and torch's setting for products
    invariant: Callable[..., Tensor] | None = None  # what must agree, of results that are not unique
    # For an operation whose text option is a small program, such as a list of gates, and so may be any text. From a
    # call's sizes and options, `derive` computes further numbers and texts for its kernels, or raises if they disagree.
    # `fit` turns any sizes and options into some nearby that agree, for a sample.
    derive: Callable[[Mapping[str, Any]], Mapping[str, int | str]] | None = None
    fit: Callable[[Sizes, tuple[Any, ...]], tuple[Sizes, tuple[Any, ...]]] = _as_they_are
    _layouts: tuple[tuple[bool, int, tuple[tuple[str, int], ...]], ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Read once, since each new length pays for `sizes`: whether an operand has batch axes, how many others it
        # has, and where the named ones are from the end.
        layouts = []
        for operand in self.operands.values():
            own = operand.axes.removeprefix("...").split()
            named = tuple((axis, place - len(own)) for place, axis in enumerate(own) if axis.isidentifier())
            layouts.append((operand.axes.startswith("..."), len(own), named))
        object.__setattr__(self, "_layouts", tuple(layouts))

    @functools.cached_property
    def saved(self) -> tuple[str, ...]:
        """The buffers that the backward pass reads."""
        return (*[name for name, buffer in self.results.items() if buffer.for_backward], *self.kept)

    @functools.cached_property
    def strided(self) -> frozenset[str]:
        return frozenset(name for name, operand in self.operands.items() if operand.strided)

    @functools.cached_property
    def pick_results(self) -> Callable[[Mapping[str, Any]], Any]:
        """Takes the one result, or a tuple of several, out of a call's values."""
        return operator.itemgetter(*self.results)

    def sizes(self, tensors: Sequence[Tensor | None]) -> tuple[tuple[int, ...], dict[str, int]]:
        """The batch axes and every named size, from the first operand that has each."""
        batch = None
        sizes: dict[str, int] = {}
        for name, (batched, count, named), tensor in zip(self.operands, self._layouts, tensors, strict=True):
            if tensor is None:
                continue
            shape = tensor.shape
            if len(shape) < count:
                raise ValueError(
                    f"qlayers::{self.name} needs {name} as [{self.operands[name].axes}], got {list(shape)}"
                )
            if batch is None and batched:
                batch = tuple(shape[: len(shape) - count])
            for axis, place in named:
                if axis not in sizes:
                    sizes[axis] = shape[place]
        return batch or (), {"batch": math.prod(batch or ()), **sizes}

    def check(self, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> None:
        """Kernels trust dtypes, shapes and devices, and a traced program has left the checks of `functional` behind."""
        given = dict(zip(self.operands, tensors, strict=True))
        for name, operand in self.operands.items():
            if given[name] is None and not operand.optional:
                raise ValueError(f"qlayers::{self.name} needs {name}")
        batch, sizes = self.sizes(tensors)
        device = first_of(tensors).device
        for name, operand in self.operands.items():
            if (tensor := given[name]) is None:
                continue
            allowed = operand.dtypes if operand.like is None else (getattr(given[operand.like], "dtype", None),)
            dtypes = [dtype for dtype in operand.dtypes if dtype in allowed]
            shape = shape_of(operand.axes, batch, sizes)
            if tensor.dtype not in dtypes or tuple(tensor.shape) != shape or tensor.device != device:
                raise ValueError(
                    f"qlayers::{self.name} needs {name} as {' or '.join(map(str, dtypes)) or None} {list(shape)} on "
                    f"{device}, got {tensor.dtype} {list(tensor.shape)} on {tensor.device}; "
                    "give a traced program inputs like those it was traced with"
                )
        for (name, choices), value in zip(self.options.items(), options, strict=True):
            if isinstance(value, str) and value not in choices and self.derive is None:
                raise ValueError(f"qlayers::{self.name} needs {name} as one of {choices}, got {value!r}")

    def needs_formula(self, dtype: torch.dtype) -> bool:
        """Whether a first operand of this dtype is in a precision that no kernel has."""
        return dtype in DOUBLE and dtype not in next(iter(self.operands.values())).dtypes

    def buffers(self, tensors: Sequence[Tensor | None], train: bool) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each buffer that the forward pass fills, results first."""
        batch, sizes = self.sizes(tensors)
        kept = {name: buffer for name, buffer in self.kept.items() if train or not buffer.for_backward}
        return {
            name: (shape_of(axes, batch, sizes), dtype(first_of(tensors).dtype) if callable(dtype) else dtype)
            for name, (axes, dtype, _) in {**self.results, **kept}.items()
        }

    def sample_dtypes(self, options: Sequence[Any]) -> list[torch.dtype | None]:
        """The usual dtype of each operand, or None where one of these options stands in its place."""
        return [None if operand.unless in options else operand.dtypes[0] for operand in self.operands.values()]

    def sample(self, sizes: Sizes, dtypes: Sequence[torch.dtype | None] | None = None) -> list[Tensor | None]:
        """Operands on the CPU, from a generator of their own. A dtype of None leaves one out."""
        generator = torch.Generator().manual_seed(0)
        dtypes = dtypes or [operand.dtypes[0] for operand in self.operands.values()]
        return [
            None
            if dtype is None
            else operand.draw(shape_of(operand.axes, (sizes["batch"],), sizes), dtype, sizes, generator)
            for operand, dtype in zip(self.operands.values(), dtypes, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Algebras:
    """Operations that take the same arguments and give the same results, at different costs."""

    name: str
    operations: tuple[Operation, ...]


def first_of(tensors: Sequence[Tensor | None]) -> Tensor:
    first = tensors[0]
    assert first is not None
    return first


@functools.cache
def _factors(axes: str) -> list[list[str]]:
    return [axis.split("*") for axis in axes.split()]


def shape_of(axes: str, batch: tuple[int, ...], sizes: Sizes) -> tuple[int, ...]:
    shape: list[int] = []
    for factors in _factors(axes):
        if factors[0] == "...":
            shape += batch
        elif len(factors) == 1 and factors[0] in sizes:
            shape.append(sizes[factors[0]])
        else:
            shape.append(math.prod([int(factor) if factor.isdigit() else sizes.get(factor, 1) for factor in factors]))
    return tuple(shape)
