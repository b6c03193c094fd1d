"""Recording what the Python around the Triton kernels does: its allocations, its launches and its calls of torch.

That code sees only sizes, options and alignments, so it does the same in every call that has the same. The recorder
holds it to that. It accepts only the functions listed here, and a stage that calls any other is not recorded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_QUESTIONS = _names(
    "shape dtype device ndim nbytes itemsize is_cpu is_cuda size numel dim stride storage_offset element_size "
    "get_device is_complex is_floating_point is_contiguous is_conj is_neg __len__"
)
_ALLOCATIONS = _names("empty empty_like new_empty")
_VIEWS = _names(
    "view view_as reshape flatten unflatten squeeze unsqueeze narrow select __getitem__ unbind split chunk expand "
    "transpose permute T mT mH conj real imag view_as_real view_as_complex detach contiguous resolve_conj to"
)
_FACTORIES = _names("empty zeros ones full arange")
# The shapes of their results do not depend on values. The last few are views that may have to copy.
_CALLS = (_FACTORIES - _ALLOCATIONS) | _names(
    "zeros_like new_zeros new_full zero_ fill_ copy_ clone cat sum cumsum amax sort searchsorted add add_ mul mul_ "
    "mm bmm matmul addmm linalg_cholesky_ex linalg_solve_triangular reshape flatten contiguous resolve_conj to"
)
_CONSTANTS = int, float, complex, str, torch.dtype, torch.device, torch.memory_format, type(None), type(Ellipsis)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Buffer:
    """A tensor that lies elsewhere in each call. A replay allocates it, unless it is given or torch returns it."""

    def __init__(self, recorded: Tensor, is_allocated: bool = False) -> None:
        self.address, self.nbytes, self.is_conj = recorded.data_ptr(), recorded.nbytes, recorded.is_conj()
        self.layout, self.is_allocated = Layout.of(recorded), is_allocated

    def within(self, tensors: dict[Buffer, Tensor]) -> Tensor:
        return tensors[self]


class View:
    """A view of a buffer, which may take complex numbers as pairs of real ones, or the reverse."""

    def __init__(self, buffer: Buffer, recorded: Tensor) -> None:
        self.buffer, self.conjugates = buffer, recorded.is_conj() != buffer.is_conj
        self.splits = buffer.layout.dtype.is_complex and not recorded.is_complex()
        self.joins = recorded.is_complex() and not buffer.layout.dtype.is_complex
        self.shape, self.strides, dtype = Layout.of(
            torch.view_as_real(_as_stored(recorded)) if self.joins else recorded
        )
        self.offset = (recorded.data_ptr() - buffer.address) // dtype.itemsize if recorded.numel() else 0

    def within(self, tensors: dict[Buffer, Tensor]) -> Tensor:
        whole = torch.view_as_real(tensors[self.buffer]) if self.splits else tensors[self.buffer]
        view = whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)
        view = torch.view_as_complex(view) if self.joins else view
        return view.conj() if self.conjugates else view


def _as_stored(tensor: Tensor) -> Tensor:
    return tensor.conj() if tensor.is_conj() else tensor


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
    """Of an argument, which may be a list of tensors."""
    return type(value)([*map(function, value)]) if type(value) in (tuple, list) else function(value)


def _rebuilt(value: Any, tensors: dict[Buffer, Tensor]) -> Any:
    kind = type(value)
    if kind is Buffer or kind is View:
        return value.within(tensors)
    return kind([_rebuilt(item, tensors) for item in value]) if kind is tuple or kind is list else value


def _call_again(
    function: Any, args: list[Any], kwargs: dict[str, Any], new: list[int], tensors: dict[Buffer, Tensor]
) -> list[Tensor]:
    """Call a function on the tensors of this call, and return those of its results that are new."""
    named = {name: _rebuilt(x, tensors) for name, x in kwargs.items()} if kwargs else kwargs
    found = function(*[_rebuilt(x, tensors) for x in args], **named)
    return [found[place] for place in new] if isinstance(found, tuple) else [found] * len(new)


class Recorder(TorchFunctionMode):
    """Follows one stage, which really runs meanwhile.

    A tensor that is neither given nor made in the stage comes from a cache, and is taken for a constant.
    """

    def __init__(self, launching: Any, given: Sequence[tuple[Tensor, Buffer]]) -> None:
        super().__init__()
        self.launching, self.device = launching, given[0][0].device
        self.buffers = WeakIdKeyDictionary()  # the one in which each tensor lies
        for tensor, buffer in given:
            self.buffers[tensor] = buffer
        self.events: list[Launch | TorchCall] = []
        self.constants: list[Tensor] = []
        self.complete = True  # whether the events are all that the stage did
        self._paused = False

    def follow(self, stage: Callable[[], None]) -> None:
        listener = self.launching.listener
        outer, listener.on_launch = listener.on_launch, self._on_launch
        try:
            with self:
                self.complete = torch.empty(0, device=self.device) in self.buffers  # modes can be turned off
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
        buffer = self._buffer_of(argument)
        if buffer is None or not argument.numel():  # an empty tensor has no address
            return argument.data_ptr() if isinstance(argument, Tensor) else argument
        return Pointer(buffer, argument.data_ptr() - buffer.address)

    def _stand_in(self, argument: Any) -> Any:
        buffer = self._buffer_of(argument)
        if buffer is None:
            return argument
        found = argument.data_ptr(), Layout.of(argument), argument.is_conj()
        return buffer if found == (buffer.address, buffer.layout, buffer.is_conj) else View(buffer, argument)

    def _buffer_of(self, argument: Any) -> Buffer | None:
        if not isinstance(argument, Tensor):
            return None
        if argument not in self.buffers:
            self.constants.append(argument)
        return self.buffers.get(argument)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name  # a property
        if self._paused or not self.complete or name in _QUESTIONS:
            return function(*args, **kwargs)
        outs = [x for x in _leaves(kwargs.get("out")) if isinstance(x, Tensor)]
        layouts = [*map(Layout.of, outs)]
        result = function(*args, **kwargs)
        resized = layouts != [*map(Layout.of, outs)]
        self.complete = not resized and self._note(name, function, args, kwargs, result)
        return result

    def _note(self, name: str, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """Record one call, or return False if it cannot be repeated."""
        arguments, results = [*_leaves((args, kwargs))], result if isinstance(result, tuple) else (result,)
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if not all([isinstance(x, (Tensor, *_CONSTANTS)) for x in arguments]):
            return False
        if not all(
            [isinstance(x, Tensor) and x.device == self.device and not x.is_neg() for x in (*results, *tensors)]
        ):
            return False
        # A tensor in any other place than the first may stand for a size, which would then depend on its value.
        sized = len(tensors) == (name not in _FACTORIES) or name == "view_as"
        if name in _ALLOCATIONS:
            self.buffers[result] = Buffer(result, is_allocated=True)
            return sized and result.is_contiguous()
        if name in _VIEWS and sized and all([_is_view(x, tensors[0]) for x in results]):
            if tensors[0] in self.buffers:
                self.buffers.update([(view, self.buffers[tensors[0]]) for view in results])
            return True
        if name not in _CALLS or (not sized and name in _VIEWS | _FACTORIES):
            return False
        new = [place for place, x in enumerate(results) if all([x is not y for y in tensors])]
        if any([results[place].untyped_storage() is x.untyped_storage() for place in new for x in tensors]):
            return False
        given = [_mapped(self._stand_in, x) for x in args], {k: _mapped(self._stand_in, x) for k, x in kwargs.items()}
        reads, writes = [self.buffers[x] for x in tensors if x in self.buffers], [Buffer(results[x]) for x in new]
        self.buffers.update(zip([results[place] for place in new], writes, strict=True))
        self.events.append(TorchCall(functools.partial(_call_again, function, *given, new), reads, writes))
        return True


def _is_view(tensor: Tensor, base: Tensor) -> bool:
    """Of the same numbers, and not of their bits as another type."""
    return tensor.untyped_storage() is base.untyped_storage() and tensor.dtype.to_real() is base.dtype.to_real()
