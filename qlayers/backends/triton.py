"""The Triton back end: whether it can run here, and how to find its kernels, which are in `qlayers.kernels`."""

import functools
import importlib
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from qlayers.backends import Kernel

try:
    from qlayers.kernels.common import chunking, launch, range_check
except Exception as error:
    _missing: str | None = f"its kernels cannot be imported ({error}); install a CUDA build of torch, or triton>=3.6"
else:
    _missing = None

_POSITIONS = ("start", "padding")  # options that count as sizes, although zero leaves nothing empty
_LARGEST_STEP = 2**20  # multiply-adds in one step of a scan


@functools.cache
def obstacle(device: torch.device, operation: str | None = None) -> str | None:
    if _missing:
        return _missing
    if device.type == "cpu":
        cure = "move them to a GPU, or set TRITON_INTERPRET=1 before Triton is imported"
        return None if launch.INTERPRETED else f"the tensors are on the CPU; {cure}"
    if device.type != "cuda" or torch.version.hip:
        return f"the Triton kernels need an NVIDIA GPU, and {device} is not one"
    if not torch.cuda.is_available():
        return "torch finds no GPU; check the driver, and install a CUDA build of torch"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        name = torch.cuda.get_device_name(device)
        return f"the Triton kernels need a GPU of sm_80 (Ampere) or newer, and the {name} is sm_{major}{minor}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton builds its launchers with a C compiler and finds none; install gcc or clang, or set CC"
    try:
        launch.start_driver()
    except subprocess.CalledProcessError:
        return "Triton cannot compile its launchers; install Python's headers (python3-dev), or set CC to a working gcc"
    except Exception as error:  # Triton raises many kinds, even AssertionError for a missing libcuda
        return f"Triton cannot start ({launch.describe(error)})"
    return None


@functools.cache
def _kernel(operation: str) -> Kernel | str:
    for path in Path(launch.__file__).parents[1].glob(f"ops/*/{operation}.py"):
        return chunking.guarded(importlib.import_module(f"qlayers.kernels.ops.{path.parent.name}.{operation}"))
    return "it has no such kernel"


def kernel(operation: str, sizes: Mapping[str, int], device: torch.device | None = None) -> Kernel | str:
    if not all([size for name, size in sizes.items() if name not in _POSITIONS]):
        return "the input is empty"
    if sizes.get("branches", 0) * sizes.get("dim", 0) ** 3 > _LARGEST_STEP:
        return "a sequence has one processor to itself, which is too little for so large a step"
    return _kernel(operation)


def forbid_outside(values: Tensor, mask: Tensor | None, limit: int | None, message: str) -> None:
    """Assert on the device that contiguous values lie in [0, limit) wherever a mask of the same shape is true."""
    chunking.on_device(values.get_device(), range_check.guard, values, mask, limit, message)
