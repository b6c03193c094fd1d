"""What every public function, method and `forward` passes on the way in."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from qlayers import _torch
from qlayers._torch_workarounds import install_workarounds

Function = TypeVar("Function", bound=Callable[..., Any])


def _may_run_users_code(owner: object = None, *_: object) -> bool:
    """As a subclass, a parametrisation, a hook on a child or a hook on saved tensors does."""
    if isinstance(owner, Module) and (owner._modules or type(owner).__module__[:8] != "qlayers."):
        return True
    return _torch.may_hook_saved_tensors()


def wrapping(function: Function, call: Any) -> Function:
    """Give a wrapper the function's name and signature, and its own code, as torch.compile limits graphs by code."""
    call.__code__ = call.__code__.replace(co_name=function.__qualname__.replace(".", "_"))
    vars(call)["__signature__"] = inspect.signature(function)  # `getfullargspec` does not follow `wraps`
    return cast(Function, functools.wraps(function)(call))


def entry(function: Function) -> Function:
    """Protect a graph that is being traced, and otherwise set torch's default device aside for the call.

    While one is set, even reading a shape passes through Python, which makes a small call several times slower.
    qlayers names the device of each tensor that it makes.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _torch.compiler_is_at_work():
            install_workarounds()
            return function(*args, **kwargs)
        if _torch.function_modes() != 1 or not _torch.only_default_device_watches() or _may_run_users_code(*args):
            return function(*args, **kwargs)
        mode = _torch.pop_function_mode()
        try:
            return function(*args, **kwargs)
        finally:
            _torch.push_function_mode(mode)

    return wrapping(function, call)
