"""Declaring and launching kernels, and sizing their tiles for the device."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs

INTERPRETED: bool = knobs.runtime.interpret
_REMEMBERED_LAUNCHES = 8192
_launches: dict[tuple[Any, ...], Callable[..., None]] = {}


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    enable_fp_fusion: bool = True
    maxnreg: int | None = None


class Limits(NamedTuple):
    processors: int
    # Hopper has 227 KB of shared memory, from which its tensor cores read their operands. Every other card gets tiles
    # that fit in 101,376 bytes and leave registers for the operands.
    hopper: bool


WITHOUT_GPU = Limits(2, True)  # what the interpreter plans for


def kernel(function: Callable[..., None]) -> Any:
    """Like `triton.jit`, but the value of an argument annotated `tl.int64`, such as a length, never recompiles it.

    Nor does the address of norms, which may start anywhere in their buffer.
    """
    parameters = inspect.signature(function).parameters
    free = [name for name, p in parameters.items() if p.annotation is tl.int64 or name.endswith("norms")]
    return triton.jit(function, do_not_specialize=free)


@functools.cache
def limits(device: torch.device) -> Limits:
    if device.type != "cuda":
        return WITHOUT_GPU
    properties = torch.cuda.get_device_properties(device)
    return Limits(properties.multi_processor_count, properties.major == 9)


def start_driver() -> Any:
    """On first use Triton compiles its bindings to the driver, with what it will need for every launcher."""
    return triton.runtime.driver.active


def launch_slowly(function: Any, programs: int, options: Options, arguments: tuple[Any, ...]) -> Any:
    """Go through Triton's own dispatch, which compiles on first use, and return the compiled kernel."""
    real = [torch.view_as_real(x) if isinstance(x, Tensor) and x.is_complex() else x for x in arguments]
    with numpy.errstate(all="ignore"):  # the interpreter would warn of values that a mask discards
        return function[(programs,)](*real, **options._asdict())


def launch(function: Any, programs: int, options: Options, *arguments: Any) -> None:
    """Run a kernel on the current stream of its first argument's device. Complex tensors arrive as real pairs.

    Small calls are bound by the host, so a launch that was seen before skips Triton's dispatch. Its key holds all that
    Triton specialises on. A launch of no programs still compiles, so that a later length finds the kernel ready.
    """
    if INTERPRETED:
        if programs:
            launch_slowly(function, programs, options, arguments)
        return
    device = arguments[0].get_device()
    key, raw = [function.fn, programs, options, device], []
    for argument in arguments:
        if isinstance(argument, Tensor):
            address = argument.data_ptr()
            key.append((argument.dtype, address % 16))
            raw.append(address)
        else:
            key.append(argument)
            raw.append(argument)
    runner = _launches.get(tuple(key))
    if runner is None:
        if len(_launches) >= _REMEMBERED_LAUNCHES:
            _launches.clear()
        _launches[tuple(key)] = launch_slowly(function, programs, options, arguments)[(programs, 1, 1)]
    elif programs:
        runner(*raw, stream=triton.runtime.driver.active.get_current_stream(device))


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def fitted(size: int, largest: int) -> int:
    """The power of two from 16 to `largest` that best covers a size."""
    return min(max(1 << (size - 1).bit_length(), 16), largest)


@functools.cache
def row_tile(dim: int) -> tuple[int, int, Options]:
    """Rows, columns and options for a kernel that holds whole kets in registers, up to eight entries a thread."""
    block = fitted(dim, 2048)
    entries = 512 if dim % 16 else 1024  # narrow loads spread a thread over more rows, and each row has its addresses
    return max(entries // block, 1), block, Options(num_warps=max(block // 256, 4))


def short_of_registers(device: torch.device, dim: int) -> bool:
    """Whether a thread must hold a product's operands, or the many addresses of narrow loads, beside its sums."""
    return not limits(device).hopper or dim % 16 != 0


def floats(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=like.device)
