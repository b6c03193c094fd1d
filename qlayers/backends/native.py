"""The C++ kernels of `csrc/`, for CPUs."""

import ctypes
import importlib
from typing import Any, get_args

import torch
from torch import Tensor

from qlayers.backends.operations import NAMES, Buffers, Call, Operands, Weighting

_INTERFACE = 1
_REINSTALL = "install a C++17 compiler (g++ or clang++) and the Python headers, then reinstall qlayers"

# The enums of csrc/call.h.
_OPERATIONS = {name: code for code, name in enumerate(NAMES)}
_WEIGHTINGS = {name: code for code, name in enumerate(get_args(Weighting))}
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.complex64: 3}


def _load() -> tuple[Any, str | None]:
    try:
        module = importlib.import_module("_qlayers_native")
    except ImportError as error:
        return None, f"the C++ extension was not built or does not load ({error}); {_REINSTALL}"
    if module.INTERFACE != _INTERFACE:
        return None, f"the C++ extension {module.__file__} was built for another version of qlayers; reinstall qlayers"
    # A look-up in torch's extension also searches the libraries that it links to.
    module.share_threads(ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value)
    return module, None


extension, _missing = _load()
LEVELS: tuple[str, ...] = () if extension is None else extension.levels()
level = 0  # an index into LEVELS; the tests try each


def obstacle(device: torch.device) -> str | None:
    return _missing if device.type == "cpu" else f"it runs on CPUs and the input is on {device}"


def surely_not_negative(values: Tensor) -> bool:
    """A quick look at an ordinary float32 tensor. False means only that torch must look."""
    return (
        extension is not None
        and type(values) is Tensor
        and values.is_cpu
        and values.dtype is torch.float32
        and values.is_contiguous()
        and torch._C._has_storage(values)
        and not (values.is_neg() or torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())
        and not extension.any_sign_bit(values)
    )


def _run(
    call: Call, operands: Operands, buffers: Buffers, upstream: Tensor | None = None, out: Operands | None = None
) -> None:
    extension.run(
        level,
        torch.get_num_threads(),
        _OPERATIONS[call.name],
        _WEIGHTINGS[call.weighting],
        _DTYPES[operands.state.dtype],
        call.precision == "bfloat16",
        call.sizes,
        operands,
        buffers,
        upstream,
        out,
    )


forward = backward = _run
