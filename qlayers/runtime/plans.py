"""A plan: the flat lists of stages that compute a program's outputs and its inputs' gradients, and the cache of plans.

A program is a Python function of slots. It is planned from its arguments' shapes alone, so a plan holds no values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any, ClassVar, NamedTuple

import torch

from qlayers.backends import Call
from qlayers.runtime.record import OPERATIONS, name_of
from qlayers.runtime.sizes import Symbols, bucket
from qlayers.runtime.stages import Block, Draft, Slot, Stage, emit

TENSOR, TREE = "<tensor>", "<tree>"  # what stands for these among a program's arguments
_MOST_BUCKETS, _MOST_IN_A_BUCKET = 512, 8
Layout = tuple[tuple[int, ...], torch.dtype, bool]  # of an input: its shape, its dtype and whether it needs a gradient


class Tree:
    """An argument that holds tensors. Its signature and its tensors together say all about it.

    A subclass is made as `Subclass(*parents, *own tensors, *options)`, where the parents are trees too.
    """

    classes: ClassVar[dict[str, type[Tree]]] = {}
    signature: tuple[Any, ...]  # the name of the class, the number of its own tensors, the options and the parents'
    tensors: tuple[Any, ...]  # the parents', then its own; an absent one is None

    def __init_subclass__(cls) -> None:
        Tree.classes[cls.__name__] = cls


def grow(signature: tuple[Any, ...], tensors: Iterator[Any], twins: dict[Any, Any] | None = None) -> Any:
    """Make a tree from its signature and the next of these tensors. With `twins`, equal parts become one object."""
    name, count, options, *parents = signature
    arguments = *map(grow, parents, repeat(tensors), repeat(twins)), *islice(tensors, count), *options
    if twins is None:
        return Tree.classes[name](*arguments)
    if (name, arguments) not in twins:
        twins[name, arguments] = Tree.classes[name](*arguments)
    return twins[name, arguments]


class Program(NamedTuple):
    function: Callable[..., Any]
    strict: bool  # whether a forced back end refuses float64, where it would otherwise leave that to the formulas


PROGRAMS: dict[str, Program] = {}


class Request(NamedTuple):
    """All that a plan depends on, but for the layouts of its inputs."""

    program: str
    arguments: tuple[Any, ...]
    places: tuple[int | None, ...]  # of each tensor of the arguments among the distinct ones, which are the inputs
    target: str  # see `dispatch.target_of`


def _in_order(slots: Iterable[Slot]) -> list[Stage]:
    return sorted(frozenset().union(*[slot.stages for slot in slots]), key=lambda stage: stage.position)


def _accumulated(total: Slot | None, term: Slot, block: Block) -> Slot:
    """Each term of a block's gradient is added as soon as it is made, so that no two wait in memory."""
    term = term.view(block.dtype, *block.shape)
    return term if total is None else emit(OPERATIONS["add"], total.flatten(), term.flatten()).reshape(*block.shape)


def _zeros(block: Block) -> Slot:
    options = "zeros", math.prod(block.shape), 1, name_of(block.dtype)
    return emit(OPERATIONS["constant"], block.draft.anchor, *options).reshape(*block.shape)


def _own_blocks(slots: Iterable[Slot], foreign: set[Stage | None]) -> list[Slot]:
    """The slots, each in a block that nothing else is handed, so that writing into a result changes nothing else."""
    found: list[Slot] = []
    for slot in slots:
        if slot.block.stage in foreign or any([slot.block is other.block for other in found]):
            sizes = slot.numel(), *[1] * len(found)  # the unused sizes keep two copies of one slot apart
            copy = emit(OPERATIONS["einsum"], slot.flatten(), None, "a->a", sizes, 1.0, name_of(slot.dtype))
            slot = copy.reshape(*slot.shape)
        found.append(slot)
    return found


class Plan:
    """The stages of one program, for all inputs whose sizes lie in the same buckets."""

    def __init__(self, request: Request, layouts: Sequence[Layout]) -> None:
        self.request, self.program = request, PROGRAMS[request.program]
        self.symbols = Symbols([size for shape, _, _ in layouts for size in shape])
        draft, axes = Draft(self.symbols, request.target), map(self.symbols.axis, range(len(self.symbols.estimates)))
        self.inputs = [
            Block(draft, tuple([next(axes) for _ in shape]), dtype).slot(needs_grad)
            for shape, dtype, needs_grad in layouts
        ]
        draft.anchor = self.inputs[0].detach()
        found = self.program.function(*self._arguments())
        self.outputs = _own_blocks([found] if isinstance(found, Slot) else found, {None})
        self.forward = _in_order(self.outputs)
        self.upstream = [Block(draft, slot.shape, slot.dtype).slot() for slot in self.outputs]
        self._differentiated: set[Stage] = set()
        self.gradients = self._differentiate()
        later = _in_order([slot for slot in self.gradients if slot is not None])
        earlier = set(self.forward)
        self.backward = [stage for stage in later if stage not in earlier]
        read = [slot.block for stage in self.backward for slot in stage.reads.values() if slot is not None]
        given = [slot.block for slot in self.outputs]
        # What the forward pass must leave for the backward pass.
        self.outputs_read = [place for place, block in enumerate(given) if block in read]
        self.saved = [block for block in dict.fromkeys(read) if block.stage in earlier and block not in given]
        self.trains = any([slot.needs_grad for slot in self.outputs])
        self.follows_precision = any([stage.operation.follows_precision for stage in (*self.forward, *self.backward)])
        draft.known.clear()  # forget the stages that lost
        self.compiled: dict[Any, Any] = {}  # what executors derive from the plan

    def _arguments(self) -> Iterator[Any]:
        slots = iter([None if place is None else self.inputs[place] for place in self.request.places])
        twins: dict[Any, Any] = {}
        for argument in self.request.arguments:
            if isinstance(argument, tuple) and argument[:1] == (TREE,):
                yield grow(argument[1], slots, twins)
            else:
                yield next(slots) if argument == TENSOR else argument

    def writes(self, stage: Stage) -> dict[str, Block | None]:
        """The blocks that a stage fills. What only a backward pass reads is left out if there is none."""
        kept, trains = stage.operation.kept, stage in self._differentiated
        return {
            name: None if name in kept and kept[name].for_backward and not trains else block
            for name, block in stage.writes.items()
        }

    def _differentiate(self) -> list[Slot | None]:
        """Emit the backward pass, and return the gradient of each input."""
        totals: dict[Block, Slot] = {}
        for output, upstream in zip(self.outputs, self.upstream, strict=True):
            if output.needs_grad:
                totals[output.block] = _accumulated(None, upstream, output.block)
        for stage in reversed(self.forward):
            results = {name: stage.writes[name] for name in stage.operation.results}
            if not any([block in totals for block in results.values()]):
                continue
            self._differentiated.add(stage)
            upstream_of = {
                f"{name}_gradient": totals[block] if block in totals else _zeros(block)
                for name, block in results.items()
            }
            for operand, gradient in zip(stage.reads.values(), _pull_back(stage, upstream_of), strict=True):
                if operand is not None and operand.needs_grad and gradient is not None:
                    totals[operand.block] = _accumulated(totals.get(operand.block), gradient, operand.block)
        reached = [slot.block for slot in self.inputs if slot.block in totals]
        gradients = _own_blocks([totals[block] for block in reached], {None, *self.forward})
        return [dict(zip(reached, gradients, strict=True)).get(slot.block) for slot in self.inputs]

    @functools.cached_property
    def assumptions(self) -> list[tuple[Any, Any, str]]:
        """Pairs of sizes that must be equal, each with the operand that needs it. Kernels trust shapes."""
        pairs: dict[tuple[Any, Any], str] = {}
        for stage in self.forward:
            operands = list(stage.reads.values())
            shapes = stage.operation.operand_shapes(operands, stage.options)
            for (name, slot), shape in zip(stage.reads.items(), shapes, strict=True):
                if slot is not None:
                    in_bytes = [math.prod(x.shape) * x.dtype.itemsize for x in (slot, slot.block)]
                    for pair in (*zip(slot.shape, shape, strict=True), (in_bytes[0], in_bytes[1])):
                        pairs.setdefault(pair, f"{name} of qlayers::{stage.operation.name}")
        return [(first, second, name) for (first, second), name in pairs.items() if first != second]


def _pull_back(stage: Stage, upstream: dict[str, Slot]) -> Sequence[Slot | None]:
    """The gradient of each operand, from those of the results."""
    operation = stage.operation
    reads = {name: None if slot is None else slot.detach() for name, slot in stage.reads.items()}
    reads |= {name: stage.writes[name].slot() for name in operation.saved} | upstream
    if operation.adjoint is not None:
        options = dict(zip(operation.options, stage.options, strict=True))
        needed = [slot is not None and slot.needs_grad for slot in stage.reads.values()]
        return operation.adjoint(Call(**stage.sizes | options | reads, needed=needed))
    wanted = {f"{name}_gradient": x for name, x in stage.reads.items() if x is not None and x.needs_grad}
    buffers = {name: (slot.shape, slot.dtype) for name, slot in wanted.items()}
    filled = Stage(operation, stage.options, stage.sizes, reads, buffers, backward=True).writes
    return [filled[name].slot() if name in filled else None for name in [f"{x}_gradient" for x in operation.operands]]


@functools.lru_cache(_MOST_BUCKETS)
def _bucket(request: Request, layouts: tuple[Any, ...]) -> list[Plan]:
    return []


def plan_for(request: Request, layouts: Sequence[Layout]) -> Plan:
    """The cached plan. It is the same whichever sizes of its bucket came first, so results do not depend on history."""
    sizes = [size for shape, _, _ in layouts for size in shape]
    plans = _bucket(request, tuple([(*map(bucket, shape), dtype, needs_grad) for shape, dtype, needs_grad in layouts]))
    for plan in tuple(plans):
        if all([sizes[symbol] == size for symbol, size in plan.symbols.sharpened.items()]):
            return plan
    plan = Plan(request, layouts)
    plans[:] = [plan, *plans[: _MOST_IN_A_BUCKET - 1]]
    return plan


def forget_plans() -> None:
    _bucket.cache_clear()
