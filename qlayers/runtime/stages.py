"""What a plan is made of. A stage is one operation, and a slot stands for a contiguous tensor that is not there yet.

Code that plans calls `emit` where it would have called the operation. That runs nothing, so it may build several
ways to one result and keep the cheapest: a plan holds only the stages that its outputs need.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch

from qlayers.runtime.record import Operation
from qlayers.runtime.sizes import Symbols, fixed

Shape = tuple[Any, ...]  # of ints and `Size`s


class Draft:
    """What the stages of one plan share while it is made."""

    anchor: Slot  # an input, for the operations that have no operand to tell them the device

    def __init__(self, symbols: Symbols, target: str) -> None:
        self.symbols = symbols
        self.target = target  # names the back end and kind of device whose costs count
        self.known: dict[tuple[Any, ...], Any] = {}  # what has been emitted, by its arguments
        self.counter = itertools.count()


class Block:
    """The memory of an input, or of one buffer that a stage fills."""

    __slots__ = ("draft", "dtype", "shape", "stage")

    def __init__(self, draft: Draft, shape: Shape, dtype: torch.dtype, stage: Stage | None = None) -> None:
        self.draft, self.shape, self.dtype, self.stage = draft, shape, dtype, stage

    def slot(self, needs_grad: bool = False) -> Slot:
        differentiable = self.dtype.is_floating_point or self.dtype.is_complex
        return Slot(self, self.shape, self.dtype, needs_grad and differentiable)


class Slot(NamedTuple):
    """A view of a whole block. Views cost nothing."""

    block: Block
    shape: Shape
    dtype: torch.dtype
    needs_grad: bool

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return math.prod(self.shape)

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def reshape(self, *shape: Any) -> Slot:
        return Slot(self.block, shape, self.dtype, self.needs_grad)

    def detach(self) -> Slot:
        return Slot(self.block, self.shape, self.dtype, False)

    def unsqueeze(self, axis: int) -> Slot:
        axis %= self.ndim + 1
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def flatten(self, first: int = 0, last: int = -1) -> Slot:
        """Join the axes from `first` to `last`. If there are none, an axis of one stands for them."""
        first, end = first + self.ndim * (first < 0), last + 1 + self.ndim * (last < 0)
        return self.reshape(*self.shape[:first], math.prod(self.shape[first:end]), *self.shape[end:])

    def as_real(self) -> Slot:
        """With the real and imaginary parts alternating along the last axis."""
        if not self.is_complex():
            return self
        return Slot(self.block, (*self.shape[:-1], 2 * self.shape[-1]), self.dtype.to_real(), self.needs_grad)

    def view(self, dtype: torch.dtype, *shape: Any) -> Slot:
        """The same numbers, as real or complex ones of the same precision."""
        return Slot(self.block, shape, dtype, self.needs_grad)

    @property
    def stages(self) -> frozenset[Stage]:
        """All that must run to fill it."""
        stage = self.block.stage
        return frozenset() if stage is None else stage.earlier | {stage}


class Stage:
    """One pass of an operation. It reads slots and fills blocks, each under the name that the record gives it."""

    def __init__(
        self,
        operation: Operation,
        options: tuple[Any, ...],
        sizes: dict[str, Any],
        reads: dict[str, Slot | None],
        writes: dict[str, tuple[Shape, torch.dtype]],
        backward: bool = False,
    ) -> None:
        present = [slot for slot in reads.values() if slot is not None]
        self.draft, self.dtype = present[0].block.draft, present[0].dtype
        self.operation, self.options, self.sizes, self.backward = operation, options, sizes, backward
        self.reads = reads
        self.writes = {name: Block(self.draft, shape, dtype, self) for name, (shape, dtype) in writes.items()}
        self.earlier: frozenset[Stage] = frozenset().union(*[slot.stages for slot in present])
        self.position = next(self.draft.counter)  # later than that of any stage that it needs
        self.needs_grad = operation.invariant is None and any([slot.needs_grad for slot in present])
        self.cost: float | None = None  # the planner's notes
        self.rivals: dict[str, float] = {}


def emit(operation: Operation, *arguments: Any) -> Any:
    """Plan an operation on its operands and then its options, and return the slot of each result."""
    known = arguments[0].block.draft.known
    stage = known.get((operation, arguments))
    if stage is None:
        operands, options = arguments[: len(operation.operands)], arguments[len(operation.operands) :]
        batch, sizes = operation.sizes(operands, options)
        if operation.derive is not None:
            sizes |= {name: fixed(size) for name, size in sizes.items() if name != "batch"}
        buffers = operation.buffers(batch, sizes, operands[0].dtype, options)
        reads = dict(zip(operation.operands, operands, strict=True))
        stage = known[operation, arguments] = Stage(operation, options, sizes, reads, buffers)
    results = [stage.writes[name].slot(stage.needs_grad) for name in operation.results]
    return results[0] if len(results) == 1 else tuple(results)
