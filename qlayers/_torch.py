"""Every private name of torch that qlayers uses. Each is probed here, and has a stand-in for the day that it is gone.

A stand-in keeps results right by a slower way, or makes the one feature that needs the name raise.
Nothing here changes torch; what does is in `_torch_workarounds.py`.
"""

import contextlib
import ctypes
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


def _find(path: str, stand_in: Any = None) -> Any:
    """Look up "module:attribute.attribute"."""
    module, _, attribute = path.partition(":")
    try:
        return operator.attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return stand_in


def _gone(name: str, feature: str) -> RuntimeError:
    return RuntimeError(f"{feature} needs {name}, which torch {torch.__version__} lacks; upgrade qlayers")


def _perhaps(*_: Any) -> bool:
    return True


def _assert_on_the_host(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():
        raise _gone("torch._assert_async", "checking values in a traced graph")
    if not (condition.is_meta or condition):
        raise RuntimeError(message)


# Where one of these says yes, a slower and more general way is taken.
transforms_active: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active", _perhaps)
dispatch_modes: Callable[[], int] = _find("torch:_C._len_torch_dispatch_stack", _perhaps)
is_zero_tensor: Callable[[Tensor], bool] = _find("torch:Tensor._is_zerotensor", _perhaps)

_forward_grad_enabled: Callable[[], bool] = _find("torch:_C._is_fwd_grad_enabled", lambda: False)
_jit_is_tracing: Callable[[], bool] = _find("torch:_C._is_tracing", torch.jit.is_tracing)
_assert_async: Callable[[Tensor, str], None] = _find("torch:_assert_async", _assert_on_the_host)
_has_kernel: Callable[[str, str], bool] = _find("torch:_C._dispatch_has_kernel_for_dispatch_key", lambda *_: False)
_MPS_ASSERTS = _assert_async is not _assert_on_the_host and _has_kernel("aten::_assert_async.msg", "MPS")
_without_subclasses = _find("torch:_C.DisableTorchFunctionSubclass")
_exclude_key, _keys = _find("torch:_C._SetExcludeDispatchKeyGuard"), _find("torch:_C.DispatchKey")
_register_node, _attribute_key = [_find(f"torch.utils._pytree:{x}") for x in ("register_pytree_node", "GetAttrKey")]
_python_dispatcher = _find("torch._dispatch.python:enable_python_dispatcher", contextlib.nullcontext)
_collators = _find("torch.utils.data._utils.collate:default_collate_fn_map", {})
_top_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks", _perhaps)
_HAS_LEVEL = _find("torch.autograd.forward_ad:_current_level") is not None
_HAS_VERSION, _HAS_BASE = [_find(f"torch:Tensor.{name}") is not None for name in ("_version", "_base")]
_HAS_ACTIVE_DDP = _find("torch.nn.parallel:DistributedDataParallel._active_ddp_module", False) is not False
_DEVICE_MODE = _find("torch.utils._device:DeviceContext")
function_modes: Callable[[], int] = _find("torch:_C._len_torch_function_stack", lambda: 0)
_function_mode_at: Callable[[int], Any] = _find("torch:_C._get_function_stack_at")
pop_function_mode: Callable[[], Any] = _find("torch:_C._pop_torch_function_stack")
push_function_mode: Callable[[Any], None] = _find("torch:_C._push_on_torch_function_stack")
_HAS_MODE_STACK = None not in (_function_mode_at, pop_function_mode, push_function_mode)
_unwrap_if_dead = _find("torch:_C._functorch.unwrap_if_dead")

# These two ask what torch's public functions would, without the layers of Python around them.
compiler_is_at_work: Callable[[], Any] = torch.compiler.is_compiling
if _find("torch.compiler:_is_compiling_flag") is not None:
    compiler_is_at_work = functools.partial(vars(torch.compiler).get, "_is_compiling_flag")
fp32_precision: Callable[[str, str], str] = _find(
    "torch:_C._get_fp32_precision_getter",
    lambda name, _: getattr(torch.backends, name).matmul.fp32_precision,
)


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: str = "cpu") -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# Inductor's allocator, which skips the dispatcher. `torch.empty` would be a tenth of a small call.
empty_on_cpu: Callable[..., Tensor] = _find("torch:_C._dynamo.guards._empty_strided_cpu", _empty_strided)
empty_on_current_gpu: Callable[..., Tensor] = _find(
    "torch:_C._dynamo.guards._empty_strided_cuda", functools.partial(_empty_strided, device="cuda")
)


def run_while_tracing(function: Any) -> Any:
    """Like `torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True
    return function


@run_while_tracing
def _shortened(message: str, limit: int) -> str:
    """The first `limit` bytes at most, cut between words. Messages name the cause first and the cure last."""
    if len(message.encode()) <= limit:
        return message
    start = message.encode()[: limit - 3].decode(errors="ignore")
    return (start.rpartition(" ")[0] or start) + "..."


def assert_async(condition: Tensor, message: str) -> None:
    """Fail when the device reaches a false condition, without waiting for it.

    Whatever the condition, torch raises at once for a message of 250 bytes on MPS, or 255 on CUDA. It is bounded on
    every device, since a traced graph may move to another. Where MPS has no such assert, the CPU checks and waits.
    """
    _assert_async(condition.cpu() if condition.is_mps and not _MPS_ASSERTS else condition, _shortened(message, 249))


def only_default_device_watches() -> bool:
    """Where one function mode is in force: whether it is torch's default device."""
    return _HAS_MODE_STACK and type(_function_mode_at(0)) is _DEVICE_MODE


def forward_mode_active() -> bool:
    return not _HAS_LEVEL or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a compiler, a tracer or a transform follows the calls."""
    if is_dynamo_compiling() or compiler_is_at_work() or transforms_active() or dispatch_modes():
        return True
    return not _HAS_LEVEL or forward_ad._current_level >= 0 or _jit_is_tracing()


def apply(function: Any, constant: Any, tensors: Sequence[Tensor]) -> Any:
    """`function.apply(constant, *tensors)` where no transform is active, without the Python that looks for one."""
    if _unwrap_if_dead is None:
        return function.apply(constant, *tensors)
    return super(torch.autograd.Function, function).apply(constant, *map(_unwrap_if_dead, tensors))


def may_hook_saved_tensors() -> bool:
    return _top_hooks(True) is not None


def version(tensor: Tensor) -> int | None:
    """How often a tensor's memory was changed in place; None where torch keeps no count."""
    return tensor._version if _HAS_VERSION and not tensor.is_inference() else None


def version_again(tensor: Tensor) -> int:
    """The same, more quickly, of a tensor that is known to have one."""
    return tensor._version


def may_change_unseen(tensor: Tensor) -> bool:
    """Whether the tensor has no count of its changes, or is one that an optimiser may step, or a view of that."""
    if not (_HAS_BASE and _HAS_VERSION) or type(tensor) is not Tensor or tensor.is_inference():
        return True
    base = tensor._base
    base = tensor if base is None else base
    return type(base) is not Tensor or (base.requires_grad and base.is_leaf)


def reentrant_checkpoint() -> Any:
    """Under no_grad: the context of the reentrant checkpoint whose first run this is, if any."""
    if _forward_grad_enabled() or torch.is_inference_mode_enabled():  # only a `Function` turns both kinds off
        return None
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_varnames[:2] != ("ctx", "run_function"):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["ctx"]


def as_parameter(tensor: Any) -> Any:
    """Make `isinstance` take a tensor of a subclass for a parameter, as `nn.Parameter` does."""
    tensor._is_param = True
    return tensor


def may_be_inside_ddp() -> bool:
    if _HAS_ACTIVE_DDP:
        return torch.nn.parallel.DistributedDataParallel._active_ddp_module is not None
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def example_of(size: Any) -> int:
    """A size, or the example behind a traced one. Reading it adds no guard."""
    if isinstance(size, int):
        return size
    return int(size) if isinstance(size, Tensor) else getattr(size.node, "hint", None) or 64  # jit.trace gives tensors


def parallel_for() -> int:
    """The address of the C function that lends torch's threads, or zero."""
    try:  # a look-up in torch's extension also searches the libraries that it links to
        return ctypes.cast(ctypes.CDLL(_find("torch:_C.__file__")).torch_parallel_for, ctypes.c_void_p).value or 0
    except AttributeError:
        return 0


def call_as_usual(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Answer `__torch_function__` as if the class had none."""
    if _without_subclasses is None:
        return NotImplemented
    with _without_subclasses():
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def lazy_bits_honoured() -> Iterator[None]:
    """Below a dispatch mode, such as the compiler's first run, torch would ignore the `.conj()` of a formula."""
    if _exclude_key is None or _keys is None:
        raise _gone("torch._C._SetExcludeDispatchKeyGuard", "running plain torch inside a traced operation")
    with _exclude_key(_keys.Conjugate, False), _exclude_key(_keys.Negative, False):
        yield


def register_pytree(cls: type, name: str, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """`flatten` gives the children and a context that starts with their names."""

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, context = flatten(node)
        return [(_attribute_key(key), child) for key, child in zip(context[0], children, strict=True)], context

    if _register_node is not None and _attribute_key is not None:  # else torch.export refuses the class, and says so
        _register_node(cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys)


def register_collator(cls: type, collate: Callable[[list[Any]], Any]) -> None:
    _collators[cls] = lambda batch, **_: collate(batch)


def argument_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def is_mutating_custom_op(function: Any) -> bool:
    """Whether it is an operator from outside torch, or a packet of such, whose schema says that it writes."""
    overloads = [getattr(function, name) for name in function.overloads()] if hasattr(function, "overloads") else []
    schemas = [x._schema for x in (function, *overloads) if hasattr(x, "_schema")]
    return any([schema.is_mutable and not schema.name.startswith("aten::") for schema in schemas])


def real_behind(fake: Tensor) -> Tensor | None:
    """The tensor for which torch.export has put this one into a module, if it can be told."""
    try:
        converter = fake.fake_mode.fake_tensor_converter  # type: ignore[attr-defined]
        known = converter.meta_converter.describer.lookup_tensor
        return next((real for real, key in known.items() if converter.tensor_memo.get(key) is fake), None)
    except AttributeError:
        return None


def scan(body: Callable[..., Any], state: Tensor, sequences: Sequence[Tensor], shared: Sequence[Any]) -> Any:
    """A loop that a tracer records as one node."""
    loop = _find("torch._higher_order_ops.scan:scan_op")
    if loop is None:
        raise _gone("torch._higher_order_ops.scan", "exporting a loop over time")
    return loop(body, [state], list(sequences), tuple(shared))


def exporting_to_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    return bool(torch.onnx.is_in_onnx_export())


@contextlib.contextmanager
def faking(fake: Tensor | None) -> Iterator[None]:
    """Have operators make fake tensors that go with this one, also of symbolic sizes.

    Before torch 2.13, many take such sizes only under the Python dispatcher.
    """
    with getattr(fake, "fake_mode", contextlib.nullcontext()), _python_dispatcher():
        yield
