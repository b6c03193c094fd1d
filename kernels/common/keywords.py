"""Launching a kernel that has too many parameters to be read by position."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from qlayers.kernels.common.launch import Options, launch


@functools.cache
def _absent(function: Callable[..., None]) -> dict[str, None]:
    return dict.fromkeys(inspect.signature(function).parameters)


def launch_by_name(function: Any, programs: int, options: Options, /, **arguments: Any) -> bool:
    """`launch` with keyword arguments. A tensor that is left out is None."""
    defaults = _absent(function.fn)
    ordered = defaults | arguments
    if len(ordered) != len(defaults):
        raise TypeError(f"{function.fn.__name__} has no parameter {sorted(ordered.keys() - defaults.keys())}")
    return launch(function, programs, options, *ordered.values())
