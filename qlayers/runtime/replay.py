"""Replaying a pass on a GPU: its recorded launches run with new addresses, and without the Python that chose them.

Memory that only kernels touch lies in one workspace, whose space is used again once a buffer's last reader is queued.
Each call allocates its own workspace on the current stream, so threads, streams and CUDA graphs need nothing special.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlayers import _torch, backends
from qlayers.backends import graphs
from qlayers.runtime.interpreters import Step, Stepwise, as_result
from qlayers.runtime.precision import autocast_dtype
from qlayers.runtime.recording import Buffer, Launch, Layout, Pointer, Recorder, TorchCall
from qlayers.runtime.stages import Block

RUNS_BEFORE_RECORDING = 2  # recording costs several runs, which sizes that seldom return would not repay
_MOST_RECORDINGS = 32  # of one pass, each for other alignments
_LARGE = 2**24  # bytes; so large a buffer has memory of its own, for no longer than it is needed
_ALIGNMENT = 256


class Segment(NamedTuple):
    """Buffers go by their numbers here."""

    allocations: list[tuple[int, Layout]]
    # A launcher, its arguments, and for each pointer among them its place, its buffer and its offset.
    launches: list[tuple[Callable[..., None], list[Any], list[tuple[int, int, int]]]]
    calls: list[tuple[Callable[..., Sequence[Tensor]], list[tuple[Buffer, int]], list[int]]]  # at most one
    spent: list[int]


def _is_large(buffer: Buffer) -> bool:
    return buffer.is_allocated and buffer.nbytes > _LARGE


def _aligned(tensor: Tensor) -> Tensor:
    """Kernels are compiled for the alignment of each address, and a formula may return a view that starts anywhere."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def offsets_in_workspace(lives: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Give each buffer the first gap that is free from its first use to its last. Return those and the whole size."""
    offsets, size, taken = {}, 0, list[tuple[int, int, int]]()
    for buffer, (first, last) in sorted(lives.items(), key=lambda item: item[1]):
        taken = sorted([x for x in taken if x[2] >= first])
        offset, room = 0, -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
        for start, end, _ in taken:
            if offset + room <= start:
                break
            offset = end
        taken.append((offset, offset + room, last))
        offsets[buffer], size = offset, max(size, offset + room)
    return offsets, size


class Replay:
    """The events of a pass, with the memory of each buffer planned."""

    def __init__(
        self,
        events: Sequence[Launch | TorchCall],
        given: Sequence[Buffer],
        returned: Sequence[tuple[Buffer, Layout]],
        constants: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self.device, self.index, self.constants = device, device.index, constants
        self.empty = _torch.empty_on_current_gpu if device.type == "cuda" else _torch.empty_on_cpu
        self.stream_of = next((x.launcher.stream_of for x in events if isinstance(x, Launch)), lambda _: 0)
        lives: dict[Buffer, tuple[int, int]] = {}
        for time, buffers in enumerate([*[event.buffers for event in events], [x[0] for x in returned]]):
            lives |= {buffer: (lives.get(buffer, (time,))[0], time) for buffer in buffers}
        seen_by_torch = {buffer for event in events if isinstance(event, TorchCall) for buffer in event.buffers}
        tensors = seen_by_torch | {x[0] for x in returned} | {x for x in lives if not x.is_allocated or _is_large(x)}
        offsets, size = offsets_in_workspace({buffer: life for buffer, life in lives.items() if buffer not in tensors})
        workspace = Buffer(torch.empty(size, dtype=torch.uint8, device="meta"), is_allocated=True)
        own = dict.fromkeys([*given, workspace, *[buffer for buffer in lives if buffer in tensors]])
        self._numbers = numbers = {buffer: number for number, buffer in enumerate(own)}
        self._homes = {x: (numbers[workspace], offsets[x]) if x in offsets else (numbers[x], 0) for x in lives}
        self.blanks = [None] * (len(own) - len(given))
        self.returned: list[tuple[int, Callable[[Tensor], Tensor] | None]] = []
        for buffer, layout in returned:
            if buffer.is_allocated and buffer not in seen_by_torch:
                buffer.layout = layout
            is_ready = buffer.is_allocated and buffer.layout == layout
            view = None if is_ready else functools.partial(as_result, layout.shape, layout.dtype)
            self.returned.append((numbers[buffer], view))
        if offsets:
            lives[workspace] = min([lives[x][0] for x in offsets]), max([lives[x][1] for x in offsets])
        self.segments = self._cut(events, {buffer: lives[buffer] for buffer in own if buffer in lives})

    def _cut(self, events: Sequence[Launch | TorchCall], lives: dict[Buffer, tuple[int, int]]) -> list[Segment]:
        """A segment ends with each call of torch, and wherever a large buffer can be freed."""
        born: list[list[Buffer]] = [[] for _ in range(len(events) + 1)]
        spent: list[list[Buffer]] = [[] for _ in range(len(events) + 1)]
        for buffer, (first, last) in lives.items():
            born[first].append(buffer)
            spent[last].append(buffer)
        segments, numbers = [Segment([], [], [], [])], self._numbers
        for time, event in enumerate([*events, None]):
            segment = segments[-1]
            segment.allocations.extend([(numbers[x], x.layout) for x in born[time] if x.is_allocated])
            if event is None:
                break
            if isinstance(event, Launch):
                segment.launches.append(self._prepared(event))
            else:
                reads = [(x, numbers[x]) for x in event.reads]
                segment.calls.append((event.run, reads, [numbers[x] for x in event.writes]))
            segment.spent.extend([numbers[x] for x in spent[time]])
            if segment.calls or any(map(_is_large, spent[time])):
                segments.append(Segment([], [], [], []))
        return [segment for segment in segments if any(segment)]

    def _prepared(self, launch: Launch) -> tuple[Callable[..., None], list[Any], list[tuple[int, int, int]]]:
        arguments = [launch.programs, 1, 1, None, *launch.launcher.handles, *launch.arguments]
        pointers = [
            (place, *self._homes[x.buffer], x.offset) for place, x in enumerate(arguments) if type(x) is Pointer
        ]
        return (
            launch.launcher.run,
            arguments,
            [(place, home, start + offset) for place, home, start, offset in pointers],
        )

    def __call__(self, tensors: Sequence[Tensor], given_addresses: list[int]) -> list[Tensor]:
        device, index, empty = self.device, self.index, self.empty
        if index is not None and index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(tensors, given_addresses)
        if self.constants and graphs.is_capturing(device):
            graphs.keep_for_good(self.constants)
        memory: list[Any] = [*tensors, *self.blanks]
        addresses: list[Any] = [*given_addresses, *self.blanks]
        stream = self.stream_of(index)
        for allocations, launches, calls, spent in self.segments:
            for number, layout in allocations:
                memory[number] = tensor = empty(*layout)
                addresses[number] = tensor.data_ptr()
            for run, recorded, pointers in launches:
                arguments = recorded.copy()
                arguments[3] = stream
                for place, number, offset in pointers:
                    arguments[place] = addresses[number] + offset
                run(*arguments)
            for call, reads, writes in calls:
                for number, tensor in zip(writes, call({x: memory[number] for x, number in reads}), strict=True):
                    memory[number] = tensor
                    addresses[number] = tensor.data_ptr()
            for number in spent:
                memory[number] = None
        return [memory[number] if view is None else view(memory[number]) for number, view in self.returned]


class Replaying:
    """Runs a pass stage by stage at first, and replays it once it has come back a few times."""

    def __init__(self, stepwise: Stepwise, launching: Any) -> None:
        self.stepwise, self.launching, self.device = stepwise, launching, stepwise.device
        self.device_type = self.device.type
        self.runs = 0
        self.replays: dict[tuple[Any, ...], Replay] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.runs += 1
        if self.runs <= RUNS_BEFORE_RECORDING or self.launching.is_profiled():
            return self.stepwise(tensors)
        addresses = [*map(Tensor.data_ptr, tensors)]
        # The alignments choose the compiled kernels, and the two settings may change the dtype of what torch returns.
        key = autocast_dtype(self.device_type), torch.get_default_dtype(), *[address & 15 for address in addresses]
        replay = self.replays.get(key)
        if replay is not None:
            return replay(tensors, addresses)
        if len(self.replays) >= _MOST_RECORDINGS or graphs.is_capturing(self.device):
            return self.stepwise(tensors)
        results, self.replays[key] = self._record(tensors)
        return results

    def _record(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Replay]:
        stepwise, events, constants = self.stepwise, list[Launch | TorchCall](), list[Tensor]()
        # The recorder tells tensors apart by identity, and this call may pass one tensor where the next passes two.
        memory = dict(zip(stepwise.given, map(Tensor.detach, tensors), strict=True))
        given = [*map(Buffer, tensors)]
        buffers = dict(zip(stepwise.given, given, strict=True))
        for step in stepwise.steps:
            reads, writes = [[*dict.fromkeys([entry[1] for entry in group])] for group in (step.reads, step.writes)]
            recorder = Recorder(self.launching, [(memory[block], buffers[block]) for block in reads])
            run = functools.partial(stepwise.run, step, memory)
            recorder.follow(run) if _is_triton(step) else run()
            if _is_triton(step) and recorder.complete:
                buffers |= {block: recorder.buffers[memory[block]] for block in writes}
                events += recorder.events
                constants += recorder.constants
            elif not any([memory[block].numel() for block in writes]):
                buffers |= {block: Buffer(memory[block], is_allocated=True) for block in writes}
            else:
                memory |= {block: _aligned(memory[block]).detach() for block in writes}
                buffers |= {block: Buffer(memory[block]) for block in writes}
                whole = functools.partial(_run_whole, stepwise, step, {x: buffers[x] for x in reads}, writes)
                events.append(TorchCall(whole, [buffers[x] for x in reads], [buffers[x] for x in writes]))
            for block in step.spent:
                del memory[block]
        results = [as_result(shape, dtype, memory[block]) for block, shape, dtype in stepwise.returned]
        returned = [(buffers[x[0]], Layout.of(result)) for x, result in zip(stepwise.returned, results, strict=True)]
        return results, Replay(events, given, returned, constants, self.device)


def _is_triton(step: Step) -> bool:
    """A record's own backward pass is plain torch, whichever back end served its forward pass."""
    return step.server.backend == "triton" and not (step.stage.backward and step.stage.operation.backward)


def _run_whole(
    stepwise: Stepwise, step: Step, reads: dict[Block, Buffer], writes: list[Block], tensors: dict[Buffer, Tensor]
) -> list[Tensor]:
    """A stage that was not recorded runs its Python in every call."""
    memory = {block: tensors[buffer] for block, buffer in reads.items()}
    stepwise.run(step, memory)
    return [_aligned(memory[block]) for block in writes]


def replayed(stepwise: Stepwise) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """The same pass, with less work for the host if it launches compiled Triton kernels."""
    if not any(map(_is_triton, stepwise.steps)):
        return stepwise
    triton: Any = backends.load("triton")
    return stepwise if triton.launch.INTERPRETED else Replaying(stepwise, triton.launch)
