"""Three ways to run a plan's stages: all in C++, one by one from Python, or as formulas under autograd."""

from __future__ import annotations

import contextlib
import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlayers.backends import Call, KernelFailure, native
from qlayers.runtime import dispatch, self_check
from qlayers.runtime.dispatch import Server
from qlayers.runtime.plans import Plan
from qlayers.runtime.precision import ROUNDING, Precision, autocast_dtype
from qlayers.runtime.record import as_tuple
from qlayers.runtime.sizes import Size, estimate, value_of
from qlayers.runtime.stages import Block, Slot, Stage
from qlayers.runtime.tensors import parts, plain

Values = Sequence[Any]  # of a plan's symbols


class Pass(NamedTuple):
    """The forward or backward half of a plan."""

    stages: list[Stage]
    given: list[Block]
    returned: list[Slot]


def passes_of(plan: Plan, saved: Sequence[Block]) -> tuple[Pass, Pass]:
    """The forward pass returns the outputs and then `saved`.

    The backward pass takes the inputs, the outputs that it reads, `saved` and the outputs' gradients.
    """
    inputs, upstream = [[slot.block for slot in slots] for slots in (plan.inputs, plan.upstream)]
    given = [*inputs, *[plan.outputs[place].block for place in plan.outputs_read], *saved, *upstream]
    forward = Pass(plan.forward, inputs, [*plan.outputs, *[block.slot() for block in saved]])
    return forward, Pass(plan.backward, given, [slot for slot in plan.gradients if slot is not None])


def evaluated(value: Any, values: Values) -> Any:
    """A size, a shape or an option, with numbers in the place of symbols."""
    return tuple([value_of(x, values) for x in value]) if isinstance(value, tuple) else value_of(value, values)


def settings_of(stage: Stage, precision: Precision) -> dict[str, Any]:
    """All of a stage's `Call` but its tensors."""
    operation, precision = stage.operation, precision if stage.operation.follows_precision else "float32"
    absent = [f"{name}_gradient" for name in operation.operands] if stage.backward else operation.kept
    options = dict(zip(operation.options, stage.options, strict=True), **operation.derived(stage.sizes, stage.options))
    return dict.fromkeys(absent) | stage.sizes | options | {"precision": precision, "rounding": ROUNDING[precision]}


def server_of(stage: Stage, values: Values, device: torch.device, wanted: str | None) -> Server:
    sizes = {name: value_of(size, values) for name, size in stage.sizes.items()}
    dtypes = [getattr(stage.reads[name], "dtype", None) for name in stage.operation.operands]
    return dispatch.choose(stage.operation, device, dtypes, sizes, wanted)


def _viewed(tensor: Tensor, shape: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
    if tensor.is_complex() != dtype.is_complex:
        if tensor.is_complex():
            return parts(tensor).reshape(shape)
        pairs = tensor.reshape(*shape, 2)
        # A view may start in the middle of a complex number, and a traced graph cannot ask.
        if torch.compiler.is_compiling() or not pairs.is_contiguous() or pairs.storage_offset() % 2:
            return torch.complex(*pairs.unbind(-1))
        return torch.view_as_complex(pairs)
    return tensor if _is(tensor.shape, shape) else tensor.reshape(shape)


def _is(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two shapes are the same, asked in a way that puts no guard on a traced size."""
    return len(shape) == len(other) and all(
        [type(a) is type(b) is int and a == b for a, b in zip(shape, other, strict=True)]
    )


def walk(
    plan: Plan, values: Values, tensors: Sequence[Tensor], call: Callable[..., Any] | None = None
) -> tuple[Tensor, ...]:
    """Run the forward pass in plain torch, which autograd, transforms and tracers follow.

    Each stage is its formula, or `call(stage, *arguments)`.
    """
    memory = dict(zip([slot.block for slot in plan.inputs], tensors, strict=True))
    last_reader = {slot.block: stage for stage in plan.forward for slot in stage.reads.values() if slot is not None}
    last_reader = {
        block: stage for block, stage in last_reader.items() if all([block is not x.block for x in plan.outputs])
    }

    def read(slot: Slot | None) -> Tensor | None:
        return None if slot is None else _viewed(memory[slot.block], evaluated(slot.shape, values), slot.dtype)

    device_type = tensors[0].device.type
    with torch.autocast(device_type, enabled=False) if autocast_dtype(device_type) else contextlib.nullcontext():
        for stage in plan.forward:
            operands = [read(slot) for slot in stage.reads.values()]
            operands = [
                x.detach() if x is not None and slot is not None and _is_cut(slot) else x
                for x, slot in zip(operands, stage.reads.values(), strict=True)
            ]
            arguments = *operands, *[evaluated(option, values) for option in stage.options]
            results = stage.operation.formula(*arguments) if call is None else call(stage, *arguments)
            memory.update(zip(stage.writes.values(), as_tuple(results), strict=False))
            for slot in stage.reads.values():
                if slot is not None and last_reader.get(slot.block) is stage:
                    memory.pop(slot.block, None)
    return tuple([x for x in map(read, plan.outputs) if x is not None])


def _is_cut(slot: Slot) -> bool:
    return not slot.needs_grad and (slot.dtype.is_floating_point or slot.dtype.is_complex)


class Step(NamedTuple):
    stage: Stage
    server: Server
    settings: dict[str, Any]
    reads: list[tuple[str, Block, tuple[int, ...], torch.dtype]]
    writes: list[tuple[str, Block, tuple[int, ...]]]
    spent: list[Block]  # no later stage reads these


class Outline:
    """What is the same in a pass at all sizes. Each size and shape is a place in a table, which `at` fills."""

    def __init__(self, plan: Plan, half: Pass, precision: Precision) -> None:
        self._sizes: dict[Any, int] = {}
        self._shapes: dict[tuple[int, ...], int] = {}
        self.given, self.stages = half.given, list[tuple[Any, ...]]()
        self.returned = [(slot.block, self._shape(slot.shape), slot.dtype) for slot in half.returned]
        needed = {slot.block for slot in half.returned}
        for stage in reversed(half.stages):
            settings = settings_of(stage, precision) | {name: None for name, x in stage.reads.items() if x is None}
            sizes = [(name, self._size(x)) for name, x in settings.items() if type(x) is Size]
            tuples = {name: x for name, x in settings.items() if isinstance(x, tuple) and Size in map(type, x)}
            shapes = [(name, self._shape(x)) for name, x in tuples.items()]
            reads = [(name, x.block, self._shape(x.shape), x.dtype) for name, x in stage.reads.items() if x]
            writes = [(name, x, self._shape(x.shape)) for name, x in plan.writes(stage).items() if x]
            touched = {entry[1] for entry in reads} | {entry[1] for entry in writes}
            dtypes = [getattr(stage.reads[name], "dtype", None) for name in stage.operation.operands]
            self.stages.insert(0, (stage, settings, sizes, shapes, reads, writes, list(touched - needed), dtypes))
            needed |= touched

    def _size(self, size: Any) -> int:
        return self._sizes.setdefault(size, len(self._sizes))

    def _shape(self, shape: tuple[Any, ...]) -> int:
        return self._shapes.setdefault(tuple(map(self._size, shape)), len(self._shapes))

    def at(self, values: Values) -> tuple[list[int], list[tuple[int, ...]]]:
        sizes = [value_of(size, values) for size in self._sizes]
        return sizes, [tuple(map(sizes.__getitem__, places)) for places in self._shapes]


class Stepwise:
    """Runs a pass stage by stage, each on the back end that serves it."""

    def __init__(self, outline: Outline, values: Values, device: torch.device, wanted: str | None) -> None:
        self.given, self.device, self.wanted = outline.given, device, wanted
        sizes, shapes = outline.at(values)
        self.returned = [(block, shapes[place], dtype) for block, place, dtype in outline.returned]
        self.steps: list[Step] = []
        self.provisional = False  # whether a kernel is left out only because it cannot be checked just now
        for stage, settings, named_sizes, named_shapes, reads, writes, spent, dtypes in outline.stages:
            settings = settings | {name: sizes[place] for name, place in named_sizes}
            settings |= {name: shapes[place] for name, place in named_shapes}
            server = dispatch.choose(stage.operation, device, dtypes, {x: settings[x] for x in stage.sizes}, wanted)
            server = self._checked(self_check.Trial(stage.operation, server, device, settings, dtypes))
            reads = [(name, block, shapes[place], dtype) for name, block, place, dtype in reads]
            writes = [(name, block, shapes[place]) for name, block, place in writes]
            self.steps.append(Step(stage, server, settings, reads, writes, spent))

    def _checked(self, trial: self_check.Trial) -> Server:
        operation, server = trial.operation, trial.server
        if server.backend == "reference" or not self_check.is_due(trial):
            return server
        if self_check.must_wait(self.device):
            self.provisional = True
            reason = f"{server.backend}: its kernel cannot be checked while a CUDA graph is captured"
            return dispatch.in_torch(operation, (reason,))
        try:
            self_check.verify(trial)
        except KernelFailure as failure:
            dispatch.retire(server.backend, operation, self.device, failure, self.wanted)
            raise
        return server

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        memory = dict(zip(self.given, tensors, strict=True))
        for step in self.steps:
            self.run(step, memory)
            for block in step.spent:
                del memory[block]
        return [as_result(shape, dtype, memory[block]) for block, shape, dtype in self.returned]

    def run(self, step: Step, memory: dict[Block, Tensor]) -> None:
        """Run one stage on the tensors in `memory`, and add those that it writes."""
        stage, server, settings, reads, writes, _ = step
        call, device = Call(**settings), self.device
        names = vars(call)
        for name, block, shape, dtype in reads:
            tensor = memory[block]
            names[name] = tensor if tensor.dtype is dtype and tensor.shape == shape else _viewed(tensor, shape, dtype)
        run = None if server.kernel is None else server.kernel[stage.backward]
        if run is None:
            names |= _by_formula(stage, call)
        for name, block, shape in writes:
            if names.get(name) is None:
                names[name] = torch.empty(shape, dtype=block.dtype, device=device)
            memory[block] = names[name]
        if run is not None:
            try:
                run(call)
            except KernelFailure as failure:
                dispatch.retire(server.backend, stage.operation, device, failure, self.wanted)
                raise


def as_result(shape: tuple[int, ...], dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return _viewed(tensor, shape, dtype).detach()  # autograd would refuse a write into a view


def _by_formula(stage: Stage, call: Call) -> dict[str, Tensor]:
    """What a stage's kernel would have written. The backward pass runs the formula again."""
    operation, names = stage.operation, vars(call)
    operands, options = [[names[name] for name in group] for group in (operation.operands, operation.options)]
    casts = autocast_dtype(operands[0].device.type)
    with torch.autocast(operands[0].device.type, enabled=False) if casts else contextlib.nullcontext():
        if not stage.backward:
            results = as_tuple(operation.formula(*operands, *options))
            return dict(zip(operation.results, map(plain, results), strict=True))
        gradients = [f"{name}_gradient" for name in operation.operands]
        with torch.inference_mode(False), torch.enable_grad():
            leaves = {
                name: x.detach().requires_grad_()
                for name, x in zip(gradients, operands, strict=True)
                if name in stage.writes
            }
            results = as_tuple(operation.formula(*map(leaves.get, gradients, operands), *options))
            upstream = [names[f"{name}_gradient"] for name in operation.results]
            found = torch.autograd.grad(results, list(leaves.values()), upstream, materialize_grads=True)
    return dict(zip(leaves, map(plain, found), strict=True))


class Compiled:
    """Both passes of a plan as programs of the C++ executor, for any sizes.

    C++ allocates what no later pass needs, and frees it after its last reader. Small saved blocks share one workspace.
    """

    _SMALL = 2**16  # bytes

    def __init__(self, plan: Plan, precision: Precision, packs: bool) -> None:
        self.packed = [block for block in plan.saved if packs and estimate(_bytes(block)) <= self._SMALL]
        self.workspace = [Block(plan.inputs[0].block.draft, (0,), torch.uint8)] * bool(self.packed)
        self.passes = passes_of(plan, [*[block for block in plan.saved if block not in self.packed], *self.workspace])
        self.sizes: list[Any] = []
        self._places: dict[tuple[Any, ...], int] = {}
        self.programs = [self._program(plan, half, precision) for half in self.passes]
        self.terms = [(x.factor, x.symbols) if type(x) is Size else (x, ()) for x in self.sizes]

    def _place(self, *sizes: Any) -> int:
        """Where these stand, one after another, in the table of sizes."""
        if sizes not in self._places:
            self._places[sizes] = len(self.sizes)
            self.sizes += sizes
        return self._places[sizes]

    def _program(self, plan: Plan, half: Pass, precision: Precision) -> Any:
        blocks = [*half.given, *[slot.block for slot in half.returned], *self.packed]
        in_tensors, stages, homes = len(blocks) - len(self.packed), [], _shared_memory(half.stages, set(blocks))
        for stage in half.stages:
            settings, tensors = settings_of(stage, precision), stage.reads | plan.writes(stage)
            sizes = {name: (self._place(x), -1) for name, x in settings.items() if type(x) is Size}
            sizes |= {name: (self._place(*x), len(x)) for name, x in settings.items() if isinstance(x, tuple)}
            buffers = {}
            for name, x in tensors.items():
                if x is not None:
                    block = x.block if isinstance(x, Slot) else x
                    block = homes.get(block, block)
                    blocks += [block] * (block not in blocks)
                    buffers[name] = blocks.index(block), x.dtype
            constants = {name: x for name, x in (tensors | settings).items() if name not in sizes | buffers}
            stages.append((stage.operation.name, stage.backward, constants, sizes, buffers))
        places = [self._place(_bytes(block)) for block in blocks]
        workspace = blocks.index(self.workspace[0]) if self.packed else 0
        return native.extension.compile(tuple(stages), tuple(places), in_tensors, len(self.packed), workspace)

    def at(self, values: Values) -> tuple[Callable[[Sequence[Tensor]], list[Tensor]], ...]:
        """The forward and the backward pass at these sizes."""
        get = values.__getitem__
        sizes = array("q", [math.prod(map(get, symbols), start=factor) for factor, symbols in self.terms]).tobytes()
        forward, backward = [
            [native.allocation(evaluated(x.shape, values), x.dtype) for x in half.returned] for half in self.passes
        ]
        if self.packed:
            room = sum([value_of(_bytes(block), values) + 128 for block in self.packed])
            forward[-1] = native.allocation((room,), torch.uint8)
        halves = zip(self.programs, (forward, backward), strict=True)
        return tuple([functools.partial(native.execute, *half, sizes) for half in halves])


def _shared_memory(stages: Sequence[Stage], lasting: set[Block]) -> dict[Block, Block]:
    """For each temporary that its last reader can overwrite, the block in whose memory it lies."""
    homes: dict[Block, Block] = {}
    read_later = set(lasting)
    for stage in reversed(stages):
        first, *others = [None if slot is None else slot.block for slot in stage.reads.values()]
        if stage.operation.in_place and first is not None and first not in read_later and first not in others:
            result = next(iter(stage.writes.values()))
            homes[first] = homes.get(result, result)
        read_later.update([block for block in (first, *others) if block is not None])
    return homes


def _bytes(block: Block) -> Any:
    return math.prod(block.shape) * block.dtype.itemsize
