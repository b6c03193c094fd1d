"""The parameters and buffers of a frozen net: tensors that refuse to be written."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from qlayers import _torch

_WRITING_OPERATORS = [f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")]
_WRITING_OPERATORS += [f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift")] + ["__setitem__"]
_WRITING_COLLECTIVES = ("broadcast", "all_reduce", "all_reduce_coalesced", "reduce", "recv", "irecv", "scatter")
_RAW_MEMORY = ("data_ptr", "const_data_ptr", "storage", "untyped_storage", "_typed_storage", "__dlpack__")
_REFUSAL = (
    "the parameters and buffers of a frozen net are read-only, and do not learn; change the net that it was made "
    "from, then call frozen.load_state_dict(net.state_dict()). For tensors that can be changed, take a .clone(), or "
    "copy.deepcopy(frozen.state_dict())"
)


class _Thread(threading.local):
    trusted = False


_thread = _Thread()


@contextlib.contextmanager
def trusted() -> Iterator[None]:
    """Give plain views of read-only tensors, to code that neither writes them nor hands them out."""
    before, _thread.trusted = _thread.trusted, True
    try:
        yield
    finally:
        _thread.trusted = before


class ReadOnly(Tensor):
    """A tensor that raises if torch is asked to write it, or a view of it.

    Every function of torch is given the private tensor `_value` in its place. Its own memory holds a copy, for code
    that takes an address. A write that cannot be seen therefore changes only that copy, and no result.
    """

    _value: Tensor
    # Set on the tensors that a frozen net holds. `torch.utils.swap_tensors` refuses what has a weak reference.
    _pin: Any = None

    # Layers read these in every call, and a property is several times quicker than `__torch_function__`.
    shape = property(lambda self: self._value.shape)
    dtype = property(lambda self: self._value.dtype)
    device = property(lambda self: self._value.device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            # A graph cannot mark its views, so it reads copies. The compiler drops those that nothing writes.
            return function(*_mapped(args, _copy), **{key: _mapped(x, _copy) for key, x in kwargs.items()})
        return _rule_of(function)(function, args, kwargs)

    # torch does not pass these two methods to `__torch_function__`.
    def set_(self, *args: Any, **kwargs: Any) -> Any:
        _refuse(self)

    def as_subclass(self, cls: Any) -> Any:
        return self._value.clone().as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return snapshot(self, isinstance(self, nn.Parameter)) if self._pin else self._value.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file or another process gets a plain copy, which needs no qlayers."""
        plain = self._value.clone()
        return (nn.Parameter(plain, False) if isinstance(self, nn.Parameter) else plain).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:
        return f"ReadOnly({self._value!r})"


def value_of(tensor: Any) -> Any:
    """The private tensor behind a read-only one, which the caller must not write or hand out; else the argument."""
    return tensor._value if type(tensor) is ReadOnly else tensor


def _paired(value: Tensor, memory: Tensor) -> ReadOnly:
    tensor = memory.as_subclass(ReadOnly)
    tensor._value = value
    return tensor


def read_only_copy(tensor: ReadOnly) -> ReadOnly:
    """The same value, with memory that no earlier write through an address has touched."""
    return _paired(tensor._value, tensor._value.clone())


def snapshot(tensor: Tensor, is_parameter: bool) -> ReadOnly:
    """A read-only copy for a frozen net to hold."""
    with torch.inference_mode(False):  # so that a backward pass to the inputs can save it
        value = value_of(tensor).detach().clone()
        held = _paired(value, value.clone())
    held._pin = weakref.ref(held)
    return _torch.as_parameter(held) if is_parameter else held


def _copy(tensor: ReadOnly) -> Tensor:
    return tensor._value.clone()


def _mapped(value: Any, function: Callable[[ReadOnly], Any]) -> Any:
    if type(value) is ReadOnly:
        return function(value)
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        items = [_mapped(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _refuse(tensor: ReadOnly) -> None:
    raise RuntimeError(_REFUSAL)


def _storage(tensor: Any) -> Any:
    """None for what has none, such as a sparse tensor or one of vmap."""
    try:
        return tensor.untyped_storage() if isinstance(tensor, Tensor) else None
    except RuntimeError:
        return None


def _read(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    read: list[ReadOnly] = []

    def unwrap(tensor: ReadOnly) -> Tensor:
        read.append(tensor)
        return tensor._value

    if kwargs:
        _mapped([kwargs.get("out"), args[:1] if kwargs.get("inplace") else None], _refuse)
    result = function(*_mapped(args, unwrap), **{key: _mapped(x, unwrap) for key, x in kwargs.items()})
    several = isinstance(result, (list, tuple))
    storage = _storage(result[0] if several and result else result)
    if storage is None or _thread.trusted:
        return result
    for tensor in read:
        if result is tensor._value:
            return tensor
        if storage is tensor._value.untyped_storage():  # a view, whose own memory is the same view of the copy
            memory = _torch.call_as_usual(function, args, kwargs)
            return type(result)(map(_paired, result, memory)) if several else _paired(result, memory)
    return result


def _write(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A function that writes its first argument may still read a read-only tensor."""
    _mapped(args[0] if args else list(kwargs.values()), _refuse)
    return _read(function, args, kwargs)


def _set(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`grad = None` and `requires_grad_(False)` change nothing."""
    wanted = [*args[1:], *kwargs.values(), True][0]
    if wanted is not None and wanted is not False:
        _refuse(args[0])
    return args[0]


def _normalize(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Batch and instance norms write their running statistics when they use those of the input."""
    if kwargs.get("training") or kwargs.get("use_input_stats"):
        _mapped([args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")], _refuse)
    return _read(function, args, kwargs)


def _array(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    array = function(_copy(args[0]), *args[1:], **kwargs)
    array.flags.writeable = False
    return array


@functools.lru_cache(1024)
def _rule_of(function: Any) -> Callable[[Any, Any, dict[str, Any]], Any]:
    name = getattr(function, "__name__", "").partition(".")[0]  # an overload is called "add_.Tensor"
    if name in ("__set__", "requires_grad_"):
        return _set
    if name in ("numpy", "__array__"):
        return _array
    if name in ("batch_norm", "instance_norm"):
        return _normalize
    if name in _RAW_MEMORY or (name == "__get__" and "__cuda_array_interface__" in repr(function.__self__)):
        return _torch.call_as_usual
    collective = name in _WRITING_COLLECTIVES and function.__module__.startswith("torch.distributed")
    in_place = name.endswith("_") and not name.endswith("__")
    return _write if in_place or collective or name in _WRITING_OPERATORS else _read
