"""The native back end: the C++ of `csrc/`, which has every kernel for CPUs and the spectral solver for GPUs."""

import functools
import importlib
import importlib.util
import itertools
import operator
import sysconfig
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.backends import Call, Kernel, jacobi, sources

_MOST_GRAM_SCHMIDT = 2**18  # multiply-adds
_REINSTALL = "install a C++17 compiler (g++ or clang++) and the Python headers, then reinstall qlayers"


def _load() -> tuple[Any, str | None]:
    """Import the extension. Return it and None, or None and the reason why it cannot be used."""
    path = getattr(importlib.util.find_spec("_qlayers_native"), "origin", None) or ""
    if sysconfig.get_config_var("Py_GIL_DISABLED") and path.endswith(".abi3.so"):  # importing it would crash
        return None, f"the C++ extension {path} was built for a Python with a GIL; reinstall qlayers with this one"
    try:
        module = importlib.import_module("_qlayers_native")
    except ModuleNotFoundError:
        return None, f"the C++ extension was not built; {_REINSTALL}"
    except ImportError as error:  # after a failed build, `setup.py` leaves a module that raises this with the cause
        return None, f"the C++ extension cannot be used: {error}; mend that, then reinstall qlayers with --no-cache-dir"
    if not hasattr(module, "SOURCE") or sources.digest() not in (None, module.SOURCE):
        return None, f"the C++ extension {module.__file__} was built from other sources; reinstall qlayers"
    module.share_threads(_torch.parallel_for())
    return module, None


extension, _missing = _load()
LEVELS: tuple[str, ...] = () if extension is None else extension.levels()
level = 0  # an index into LEVELS; the tests try each


def obstacle(device: torch.device, operation: str | None = None) -> str | None:
    if device.type == "cuda" and operation in jacobi.OPERATIONS:
        return jacobi.obstacle()
    return _missing if device.type == "cpu" else f"it runs on CPUs and the input is on {device}"


def run(operation: str, backward: bool, call: Call) -> None:
    if operation in jacobi.OPERATIONS and call.matrices.is_cuda:
        jacobi.solve(operation, call)
    else:
        extension.run(level, torch.get_num_threads(), operation, backward, vars(call))


Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a shape, its strides and a dtype


def allocation(shape: tuple[int, ...], dtype: torch.dtype) -> Allocation:
    strides = [*itertools.accumulate([1, *[max(size, 1) for size in shape[:0:-1]]], operator.mul)]
    return shape, tuple(strides[: len(shape)][::-1]), dtype


def execute(program: Any, returned: Sequence[Allocation], sizes: bytes, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Allocate the results of one compiled pass of a plan, run the pass, and return them."""
    found = [*itertools.starmap(_torch.empty_on_cpu, returned)]
    extension.execute(program, level, torch.get_num_threads(), sizes, (*tensors, *found))
    return found


def kernel(operation: str, sizes: Mapping[str, int], device: torch.device) -> Kernel | str:
    if extension is not None and operation not in extension.operations():
        return "it has no such kernel"
    if operation in jacobi.OPERATIONS and (refusal := jacobi.refusal(operation, sizes, device)):
        return refusal
    if operation == "orthonormalize" and sizes["rows"] * sizes["dim"] ** 2 > _MOST_GRAM_SCHMIDT:
        return "matrix products are quicker at this size"
    return Kernel(functools.partial(run, operation, False), functools.partial(run, operation, True))


def surely_not_negative(values: Tensor) -> bool:
    """A fast check of an ordinary CPU tensor. Here and below, False means only that the caller must check in torch."""
    readable = values.is_cpu and values.dtype is torch.float32 and values.is_contiguous() and not values.is_neg()
    return readable and extension is not None and extension.bits_below(values, 0x80000000)


def surely_in_range(ids: Tensor, limit: int) -> bool:
    return ids.is_cpu and ids.is_contiguous() and extension is not None and extension.ids_below(ids, limit)


def longest_set(offsets: Tensor, tokens: int) -> int:
    """The size of the largest set that int64 CPU offsets define. −1 means that the caller must check in torch."""
    return extension.longest_set(offsets, tokens) if extension is not None and offsets.is_contiguous() else -1
