"""The record of a fused operation. The planner, the executor, the back ends and the tests all read it.

Axes are written as in "... tokens dim". The dots stand for any batch axes, which a back end reads as one, of the size
`batch`; they are the same in every tensor that has them. An axis is a name, a number, a product such as "2*dim", or a
sum. An option that is an int also counts as a size. A size that only an absent operand has is one.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlayers.backends import Call

DOUBLE = (torch.float64, torch.complex128)
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
Sizes = Mapping[str, int]
Draw = Callable[[Sequence[int], torch.dtype, Sizes, torch.Generator], Tensor]


def normal(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, generator=generator)
    return torch.randint(-1, 2, tuple(shape), generator=generator).to(dtype)


def _as_they_are(sizes: Sizes, options: tuple[Any, ...]) -> tuple[Sizes, tuple[Any, ...]]:
    return sizes, options


class Operand(NamedTuple):
    axes: str
    dtypes: tuple[torch.dtype, ...]  # those that kernels read, or none for any; the formula serves the others
    optional: bool = False
    like: str | None = None  # an earlier operand that it needs, and whose dtype it must share
    draw: Draw = normal  # makes a sample
    unless: str | None = None  # an option's value under which it is left out
    narrowed: Mapping[torch.dtype | None, tuple[torch.dtype, ...]] = {}  # its dtypes, by that of the first operand


FREE = ""  # in the place of axes, where the record's `shapes` gives them
ANCHOR = Operand(FREE, ())  # any tensor, of which only the device is read


class Buffer(NamedTuple):
    axes: str
    # Or a function of the first operand's dtype, or the name of the option that names it.
    dtype: torch.dtype | Callable[[torch.dtype], torch.dtype] | str
    for_backward: bool = False  # a result is then saved, and any other buffer is made only when training


class Work(NamedTuple):
    """What the forward and backward pass together must do. The cost model knows what each unit costs on each device."""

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
    work: Callable[..., Work] | None = None  # of the sizes; without it, the work is one pass over each tensor
    # Gives the shapes by name, for an operation whose options decide how many axes its tensors have.
    shapes: Callable[..., Mapping[str, tuple[int, ...]]] | None = None
    # Emits the operands' gradients as other operations, so that no back end needs a backward kernel.
    adjoint: Callable[[Call], Sequence[Any]] | None = None
    # Passes in plain torch, where those beat autograd through the formula. This forward pass serves where no kernel
    # does. This backward pass always serves, and returns the operands' gradients.
    forward: Callable[[Call], None] | None = None
    backward: Callable[[Call], Sequence[Tensor | None]] | None = None
    follows_precision: bool = True  # whether its results depend on autocast and torch's setting for products
    in_place: bool = False  # whether its kernels may write the first result over the first operand
    invariant: Callable[..., Tensor] | None = None  # what must agree, of results that are not unique
    # For the self-check: how the names end of the sizes that choose a GPU kernel's tiles, and a formula with the same
    # values that costs less for a small batch.
    tiled_by: tuple[str, ...] = ("dim", "operators", "features")
    cheaper_formula: Callable[..., Any] | None = None
    # For an operation whose text option is a small program, such as a list of gates. From a call's sizes and options,
    # `derive` computes further numbers and texts for its kernels, or raises if they disagree. A plan then holds for
    # those sizes alone. `fit` turns any sizes and options into some nearby that agree, for a sample.
    derive: Callable[[Mapping[str, Any]], Mapping[str, int | str]] | None = None
    fit: Callable[[Sizes, tuple[Any, ...]], tuple[Sizes, tuple[Any, ...]]] = _as_they_are
    takes_double: bool = field(init=False, repr=False)  # whether its kernels read float64 too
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
        object.__setattr__(self, "takes_double", any([x in DOUBLE for x in next(iter(self.operands.values())).dtypes]))

    @functools.cached_property
    def saved(self) -> tuple[str, ...]:
        """The buffers that the backward pass reads."""
        return (*[name for name, buffer in self.results.items() if buffer.for_backward], *self.kept)

    def sizes(self, operands: Sequence[Any], options: Sequence[Any]) -> tuple[tuple[int, ...], dict[str, int]]:
        """The batch axes and every named size, from the first operand that has each. Operands are tensors or slots."""
        batch = None
        sizes = {
            name: x for (name, samples), x in zip(self.options.items(), options, strict=True) if type(samples[0]) is int
        }
        for name, (batched, count, named), operand in zip(self.operands, self._layouts, operands, strict=True):
            if operand is None:
                continue
            shape = operand.shape
            if len(shape) < count:
                raise ValueError(
                    f"qlayers::{self.name} needs {name} as [{self.operands[name].axes}], got {list(shape)}"
                )
            if batch is None and batched:
                batch = tuple(shape[: len(shape) - count])
            for axis, place in named:
                sizes.setdefault(axis, shape[place])
        return batch or (), {"batch": math.prod(batch or ()), **sizes}

    def derived(self, sizes: Sizes, options: Sequence[Any]) -> Mapping[str, int | str]:
        return {} if self.derive is None else self.derive({**sizes, **dict(zip(self.options, options, strict=True))})

    def _shape(self, name: str, axes: str, batch: tuple[int, ...], sizes: Sizes, options: Sequence[Any]) -> Any:
        return shape_of(axes, batch, sizes) if axes != FREE or self.shapes is None else self.shapes(*options)[name]

    def operand_shapes(self, operands: Sequence[Any], options: Sequence[Any]) -> list[tuple[int, ...]]:
        """The shape that each operand must have, going by the first that has each size."""
        batch, sizes = self.sizes(operands, options)
        return [
            ()
            if x is None
            else x.shape
            if operand is ANCHOR
            else self._shape(name, operand.axes, batch, sizes, options)
            for (name, operand), x in zip(self.operands.items(), operands, strict=True)
        ]

    def has_kernels_for(self, dtypes: Sequence[torch.dtype | None]) -> bool:
        """Whether kernels read operands of these dtypes, where None stands for an absent one."""
        given = dict(zip(self.operands, dtypes, strict=True))
        for operand, dtype in zip(self.operands.values(), dtypes, strict=True):
            taken = operand.narrowed.get(dtypes[0], operand.dtypes) or [dtype]
            if dtype is not None and (dtype not in taken or dtype != given.get(operand.like or "", dtype)):
                return False
        return True

    def buffers(
        self, batch: tuple[int, ...], sizes: Sizes, first: torch.dtype, options: Sequence[Any]
    ) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each buffer that the forward pass may fill, results first."""
        found = {}
        for name, (axes, dtype, _) in {**self.results, **self.kept}.items():
            if isinstance(dtype, str):
                dtype = getattr(torch, options[list(self.options).index(dtype)])
            elif callable(dtype):
                dtype = dtype(first)
            if first in DOUBLE and not self.takes_double and not isinstance(self.results.get(name, (0, 0))[1], str):
                dtype = _WIDER.get(dtype, dtype)  # as the formula gives it
            found[name] = self._shape(name, axes, batch, sizes, options), dtype
        return found

    def sample_dtypes(self, options: Sequence[Any]) -> list[torch.dtype | None]:
        """The usual dtype of each operand, or None where one of these options stands in its place."""
        usual = [(*operand.dtypes, torch.float32)[0] for operand in self.operands.values()]
        return [None if x.unless in options else dtype for x, dtype in zip(self.operands.values(), usual, strict=True)]

    def sample_shapes(self, sizes: Sizes, options: Sequence[Any]) -> list[tuple[int, ...]]:
        sizes = {**sizes, **self.sizes([None] * len(self.operands), options)[1], "batch": sizes["batch"]}
        return [
            () if operand is ANCHOR else self._shape(name, operand.axes, (sizes["batch"],), sizes, options)
            for name, operand in self.operands.items()
        ]

    def sample(
        self, sizes: Sizes, options: Sequence[Any], dtypes: Sequence[torch.dtype | None] | None = None
    ) -> list[Tensor | None]:
        """Operands on the CPU, from a generator of their own. A dtype of None leaves one out."""
        generator, shapes = torch.Generator().manual_seed(0), self.sample_shapes(sizes, options)
        sizes = {**sizes, **self.sizes([None] * len(self.operands), options)[1], "batch": sizes["batch"]}
        layouts = zip(self.operands.values(), shapes, dtypes or self.sample_dtypes(options), strict=True)
        return [None if dtype is None else x.draw(shape, dtype, sizes, generator) for x, shape, dtype in layouts]


OPERATIONS: dict[str, Operation] = {}


def register(operation: Operation) -> Operation:
    OPERATIONS[operation.name] = operation
    return operation


def name_of(dtype: torch.dtype) -> str:
    """A dtype as an option names it."""
    return str(dtype).removeprefix("torch.")


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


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
        elif "+" in factors[0]:
            shape.append(sum([sizes[term] for term in factors[0].split("+")]))
        else:
            shape.append(math.prod([int(factor) if factor.isdigit() else sizes.get(factor, 1) for factor in factors]))
    return tuple(shape)
