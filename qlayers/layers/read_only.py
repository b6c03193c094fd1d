"""The parameters and buffers of a frozen net: tensors that refuse to be written."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from qlayers import _torch
from qlayers.backends import graphs

_WRITING_OPERATORS = [f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")]
_WRITING_OPERATORS += [f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift")] + ["__setitem__"]
_SENDING = ("send", "isend", "gather")  # the other collectives write their first argument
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
    _source: Callable[[], Tensor | None]  # a weak reference to the tensor in whose place a frozen net holds this one
    _pin: Any  # a weak reference to itself, for which `torch.utils.swap_tensors` refuses a tensor

    # Layers read these in every call, and a property is several times quicker than `__torch_function__`.
    shape = property(lambda self: self._value.shape)
    dtype = property(lambda self: self._value.dtype)
    device = property(lambda self: self._value.device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            # A graph cannot mark its views, so it reads copies. The compiler drops those that nothing writes.
            return _on_copies(function, args, kwargs)
        return _rule_of(function)(function, args, kwargs)

    # torch does not pass these two methods to `__torch_function__`.
    def set_(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(_REFUSAL)

    def as_subclass(self, cls: Any) -> Any:
        return self._value.clone().as_subclass(cls)

    # A copy, a file or another process gets a plain tensor, which needs no qlayers.
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        plain = self._value.clone()
        return nn.Parameter(plain, False) if isinstance(self, nn.Parameter) else plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _traceable(name: str) -> Callable[..., Any]:
    def method(self: ReadOnly, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return getattr(self._value.clone(), name)(*args, **kwargs)
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


# torch.compile takes a method that torch writes in Python, such as `split`, for an attribute, unless it is overridden.
for _name, _method in vars(Tensor).items():
    if inspect.isfunction(_method) and _name == _name.strip("_"):
        setattr(ReadOnly, _name, _traceable(_name))


def value_of(tensor: Any) -> Any:
    """The private tensor behind a read-only one, which the caller must not write or hand out; else the argument."""
    if type(tensor) is not ReadOnly:
        return tensor
    if not is_dynamo_compiling():
        graphs.note_read(tensor._value)
    return tensor._value


def _paired(value: Tensor, memory: Tensor) -> ReadOnly:
    tensor = memory.as_subclass(ReadOnly)
    tensor._value = value
    return tensor


def read_only_copy(tensor: ReadOnly) -> ReadOnly:
    """The same value, with memory that no earlier write through an address has touched."""
    return _paired(tensor._value, tensor._value.clone())


def snapshot(
    tensor: Tensor, is_parameter: bool, source: Callable[[], Tensor | None], into: Tensor | None = None
) -> ReadOnly:
    """A read-only copy for a frozen net to hold. Its private memory is new, unless `into` is given."""
    with torch.inference_mode(False):  # so that a backward pass to the inputs can save it
        value = value_of(tensor).detach()
        value = value.clone() if into is None else into.copy_(value)
        held = _paired(value, value.clone())
    held._source, held._pin = source, weakref.ref(held)
    return _torch.as_parameter(held) if is_parameter else held


def _copies(value: Any) -> Any:
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        items = [_copies(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value_of(value).clone() if type(value) is ReadOnly else value


def _on_copies(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*_copies(args), **{key: _copies(x) for key, x in kwargs.items()})


def _refuse_any(*written: Any) -> None:
    read_only: list[ReadOnly] = []
    _values(written, read_only)
    if read_only:
        raise RuntimeError(_REFUSAL)


def _viewed(result: Any, read: list[ReadOnly]) -> ReadOnly | None:
    """The tensor whose private memory a result shares, if any."""
    try:
        storage = result.untyped_storage() if isinstance(result, Tensor) else None
    except RuntimeError:  # a sparse tensor has none, nor has one of vmap
        return None
    for tensor in read:
        if storage is tensor._value.untyped_storage():
            return tensor
    return None


def _values(arguments: Any, read: list[ReadOnly]) -> list[Any]:
    """The arguments with private tensors in the place of read-only ones, which are added to `read`."""
    values = []
    for x in arguments:
        if type(x) is ReadOnly:
            read.append(x)
            x = value_of(x)
        elif isinstance(x, (list, tuple)):
            x = _values(x, read) if isinstance(x, list) else tuple(_values(x, read))
        values.append(x)
    return values


def _read(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    read: list[ReadOnly] = []
    if "out" in kwargs or kwargs.get("inplace"):
        _refuse_any(args[0] if kwargs.get("inplace") else kwargs["out"])
    named = dict(zip(kwargs, _values(kwargs.values(), read), strict=True)) if kwargs else kwargs
    result = function(*_values(args, read), **named)
    if _thread.trusted:
        return result
    if not isinstance(result, (list, tuple)):
        if (viewed := _viewed(result, read)) is None:
            return result
        # A view's own memory is the same view of the copy.
        return viewed if result is viewed._value else _paired(result, _torch.call_as_usual(function, args, kwargs))
    views = [_viewed(x, read) is not None for x in result]
    if not any(views):
        return result
    pieces = zip(result, _torch.call_as_usual(function, args, kwargs), views, strict=True)
    return type(result)([_paired(x, memory) if is_view else x for x, memory, is_view in pieces])


def _write(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Some functions, such as a fused optimiser's, write later arguments too, so those are copies."""
    _refuse_any(*args[:1] or kwargs.values())
    return _on_copies(function, args, kwargs)


def _set(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`grad = None` and `requires_grad_(False)` change nothing."""
    wanted = [*args[1:], *kwargs.values(), True][0]
    if wanted is not None and wanted is not False:
        raise RuntimeError(_REFUSAL)
    return args[0]


def _normalize(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Batch and instance norms write their running statistics when they use those of the input."""
    if kwargs.get("training") or kwargs.get("use_input_stats"):
        _refuse_any(args[1:3], kwargs.get("running_mean"), kwargs.get("running_var"))
    return _read(function, args, kwargs)


def _array(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    array = _on_copies(function, args, kwargs)
    array.flags.writeable = False
    return array


@functools.lru_cache(1024)
def _rule_of(function: Any) -> Callable[[Any, Any, dict[str, Any]], Any]:
    name = getattr(function, "__name__", "").partition(".")[0]  # an overload is called "add_.Tensor"
    if name in ("__set__", "requires_grad_"):
        return _set
    if name == "_has_compatible_shallow_copy_type":
        # `.to()` on another module that holds this tensor, such as an exported one, then replaces it and sets no data.
        return lambda *_: False
    if name in ("numpy", "__array__"):
        return _array
    if name in ("batch_norm", "instance_norm"):
        return _normalize
    if name in _RAW_MEMORY or (name == "__get__" and "__cuda_array_interface__" in repr(function.__self__)):
        return _torch.call_as_usual
    if (getattr(function, "__module__", None) or "").startswith("torch.distributed"):
        return _on_copies if name in _SENDING else _write
    if (name.endswith("_") and not name.endswith("__")) or name in _WRITING_OPERATORS:
        return _write
    # A custom operator may write any of its arguments, and often takes a weight first.
    return _on_copies if _torch.is_mutating_custom_op(function) else _read
