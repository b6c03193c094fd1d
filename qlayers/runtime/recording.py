"""Recording what the Python around the Triton kernels does: its allocations, its launches and its calls of torch.

That code sees only sizes, options and alignments, so it does the same in every call that has the same. The recorder
holds it to that. It accepts only the functions listed here, and a stage that calls any other is not recorded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_QUESTIONS = frozenset(
    "shape dtype device ndim nbytes itemsize is_cpu is_cuda size numel dim stride storage_offset element_size "
    "get_device is_complex is_floating_point is_contiguous is_conj is_neg __len__".split()
)
_ALLOCATIONS = frozenset("empty empty_like new_empty".split())
_VIEWS = frozenset(
    "view view_as reshape flatten unflatten squeeze unsqueeze narrow select __getitem__ unbind split chunk expand "
    "transpose permute T mT mH conj real imag view_as_real view_as_complex detach contiguous resolve_conj to".split()
)
_FACTORIES = frozenset("empty zeros ones full arange".split())
# The shapes of their results do not depend on values. The last few are views that may have to copy.
_CALLS = (_FACTORIES - _ALLOCATIONS) | frozenset(
    "zeros_like new_zeros new_full zero_ fill_ copy_ clone cat sum cumsum amax sort searchsorted add add_ mul mul_ "
    "mm bmm matmul addmm linalg_cholesky_ex linalg_solve_triangular reshape flatten contiguous resolve_conj to".split()
)
_CONSTANTS = int, float, complex, str, torch.dtype, torch.device, torch.memory_format, type(None), type(Ellipsis)


@dataclass(eq=False)
class Buffer:
    """Memory that lies elsewhere in each call."""

    address: int  # in the recorded call
    layout: tuple[tuple[int, ...], torch.dtype] | None = None  # None unless the replay has to allocate it


@dataclass(eq=False)
class View:
    """How to take a view of a buffer again."""

    buffer: Buffer
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    piece: int | None  # which one, if the function returns several


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int  # in bytes


class Launch(NamedTuple):
    launcher: Any
    programs: int
    arguments: list[Any]  # with a `Pointer` or a fixed address for each tensor

    @property
    def buffers(self) -> list[Buffer]:
        return [x.buffer for x in self.arguments if type(x) is Pointer]


class TorchCall(NamedTuple):
    """Anything that needs its buffers as tensors. It is given those of `reads`, and returns those of `writes`."""

    run: Callable[[dict[Buffer, Tensor]], Sequence[Tensor]]
    reads: list[Buffer]
    writes: list[Buffer]

    @property
    def buffers(self) -> list[Buffer]:
        return self.reads + self.writes


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)([_mapped(function, item) for item in value])
    return function(value)


def _rebuilt(tensors: dict[Buffer, Tensor], value: Any) -> Any:
    """An argument, with the tensors of this call."""
    kind = type(value)
    if kind is Buffer:
        return tensors[value]
    if kind is View:
        found = _called(value.function, value.args, value.kwargs, tensors)
        return found if value.piece is None else found[value.piece]
    return kind([_rebuilt(tensors, item) for item in value]) if kind is tuple or kind is list else value


def _called(function: Any, args: Any, kwargs: dict[str, Any], tensors: dict[Buffer, Tensor]) -> Any:
    return function(*[_rebuilt(tensors, x) for x in args], **{name: _rebuilt(tensors, x) for name, x in kwargs.items()})


def _new_results(call: Callable[..., Any], places: list[int], tensors: dict[Buffer, Tensor]) -> list[Tensor]:
    found = call(tensors)
    results = found if isinstance(found, tuple) else (found,)
    return [results[place] for place in places]


def _buffer_of(source: Buffer | View) -> Buffer:
    return source if isinstance(source, Buffer) else source.buffer


class Recorder(TorchFunctionMode):
    """Follows one stage, which really runs meanwhile.

    A tensor that is neither given nor made in the stage comes from a cache, and is taken for a constant.
    """

    def __init__(self, launching: Any, given: Sequence[tuple[Tensor, Buffer]]) -> None:
        super().__init__()
        self.launching, self.device = launching, given[0][0].device
        self.sources = WeakIdKeyDictionary()  # the buffer or view that each tensor is
        for tensor, buffer in given:
            self.sources[tensor] = buffer
        self.events: list[Launch | TorchCall] = []
        self.constants: list[Tensor] = []
        self.complete = True  # whether the events are all that the stage did
        self._paused = False

    def follow(self, stage: Callable[[], None]) -> None:
        listener = self.launching.listener
        outer, listener.on_launch = listener.on_launch, self._on_launch
        try:
            with self:
                self.complete = torch.empty(0, device=self.device) in self.sources  # modes can be turned off
                stage()
        finally:
            listener.on_launch = outer

    def _on_launch(self, function: Any, programs: int, options: Any, arguments: tuple[Any, ...]) -> bool:
        self._paused = True
        try:
            launcher, is_new = self.launching.launch_now(function, programs, options, arguments)
            if programs:
                self.events.append(Launch(launcher, programs, [*map(self._address, arguments)]))
        finally:
            self._paused = False
        return is_new

    def _address(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        source, address = self._source(argument), argument.data_ptr()
        if source is argument or not address:  # an empty tensor has no address
            return address
        return Pointer(_buffer_of(source), address - _buffer_of(source).address)

    def _source(self, argument: Any) -> Any:
        if isinstance(argument, Tensor) and argument not in self.sources:
            self.constants.append(argument)
        return self.sources.get(argument, argument) if isinstance(argument, Tensor) else argument

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self.complete and not self._paused:
            name = getattr(function, "__name__", "")
            name = getattr(function.__self__, "__name__", "") if name == "__get__" else name  # a property
            self.complete = name in _QUESTIONS or self._note(name, function, args, kwargs or {}, result)
        return result

    def _note(self, name: str, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """Record one call, or return False if it cannot be repeated."""
        arguments, results = [*_leaves((args, kwargs))], result if isinstance(result, tuple) else (result,)
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if not all([isinstance(x, (Tensor, *_CONSTANTS)) for x in arguments]):
            return False
        if not all([isinstance(x, Tensor) and x.device == self.device for x in (*results, *tensors)]):
            return False
        # A tensor in any other place than the first may stand for a size, which would then depend on its value.
        sized = len(tensors) == (name not in _FACTORIES) or name == "view_as"
        if name in _ALLOCATIONS:
            self.sources[result] = Buffer(result.data_ptr(), (tuple(result.shape), result.dtype))
            return sized and result.is_contiguous()
        if name in _VIEWS and sized and all([x.untyped_storage() is tensors[0].untyped_storage() for x in results]):
            if tensors[0] in self.sources:
                recipe = _buffer_of(self.sources[tensors[0]]), function, *_mapped(self._source, (args, kwargs))
                for piece, view in enumerate(results):
                    self.sources.setdefault(view, View(*recipe, piece if results is result else None))
            return True
        if name not in _CALLS or (not sized and name in _VIEWS | _FACTORIES):
            return False
        call = functools.partial(_called, function, *_mapped(self._source, (args, kwargs)))
        reads = [_buffer_of(self.sources[x]) for x in tensors if x in self.sources]
        new = {place: Buffer(x.data_ptr()) for place, x in enumerate(results) if all([x is not y for y in tensors])}
        for place, buffer in new.items():
            self.sources[results[place]] = buffer
        self.events.append(TorchCall(functools.partial(_new_results, call, [*new]), reads, [*new.values()]))
        # An `out` of another shape is given new memory.
        return all([self._has_not_moved(x) for x in tensors])

    def _has_not_moved(self, tensor: Tensor) -> bool:
        source = self.sources.get(tensor)
        return not isinstance(source, Buffer) or source.address == tensor.data_ptr()
