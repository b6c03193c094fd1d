"""Declaring and launching kernels, and sizing their tiles for the device."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs

from qlayers.backends import Call, KernelFailure

_RUNTIME = knobs.runtime
INTERPRETED: bool = _RUNTIME.interpret
_REMEMBERED_LAUNCHES = 8192
# The releases in which `CompiledKernel.run`, which is private, is known to take the arguments that `Launcher` gives it.
_PRIVATE_LAUNCHER_CHECKED = ("3.6.", "3.7.", "3.8.", "3.9.")
_compiled: dict[tuple[Any, ...], "Launcher"] = {}
# For each kernel, how many arguments are tensors, and where its lengths, which follow them, end.
_layouts: dict[Callable[..., None], tuple[int, int]] = {}


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    enable_fp_fusion: bool = True
    maxnreg: int | None = None
    debug: bool = False
    sanitize_overflow: bool = False


class Limits(NamedTuple):
    processors: int
    # Hopper has 227 KB of shared memory, from which its tensor cores read their operands. Every other card gets tiles
    # that fit in 101,376 bytes and leave registers for the operands.
    hopper: bool


WITHOUT_GPU = Limits(2, True)  # what the interpreter plans for


def kernel(function: Callable[..., None]) -> Any:
    """Like `triton.jit`, but the value of an argument annotated `tl.int64`, such as a length, never recompiles it.

    Nor does the address of norms or of an order, which may start anywhere. Tensors come first, and then the lengths.
    """
    parameters = inspect.signature(function).parameters
    free = [name for name, p in parameters.items() if p.annotation is tl.int64 or name.endswith(("norms", "order"))]
    lengths = [place for place, p in enumerate(parameters.values()) if p.annotation is tl.int64]
    assert lengths[-1] - lengths[0] + 1 == len(lengths)
    _layouts[function] = lengths[0], lengths[-1] + 1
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


def describe(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1] if lines else 'no message'}"


def launch_slowly(function: Any, programs: int, options: Options, arguments: tuple[Any, ...]) -> Any:
    """Go through Triton's own dispatch, which compiles on first use, and return the compiled kernel."""
    real = [torch.view_as_real(x) if isinstance(x, Tensor) and x.is_complex() else x for x in arguments]
    try:
        with numpy.errstate(all="ignore"):  # the interpreter would warn of values that a mask discards
            return function[(programs,)](*real, **options._asdict())
    except Exception as error:  # Triton raises many kinds
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in str(error):
            raise
        raise KernelFailure(f"cannot be compiled or started ({describe(error)})") from error


def is_profiled() -> bool:
    """Whether a profiler may be listening to Triton's launches."""
    return bool(getattr(_RUNTIME.launch_enter_hook, "calls", True) or getattr(_RUNTIME.launch_exit_hook, "calls", True))


def _run_publicly(compiled: Any, x: int, y: int, z: int, stream: int, *arguments: Any) -> None:
    """Triton's public launcher, under the signature of its private one."""
    compiled[x, y, z](*arguments[5:], stream=stream)


class Launcher:
    """A compiled kernel. It starts as `run(programs, 1, 1, stream, *handles, *arguments)`, with addresses as ints."""

    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled  # Triton may unload a kernel that nothing holds
        self.stream_of = triton.runtime.driver.active.get_current_stream
        self.run: Callable[..., None] = functools.partial(_run_publicly, compiled)
        self.handles: tuple[Any, ...] = (None,) * 5
        if triton.__version__.startswith(_PRIVATE_LAUNCHER_CHECKED):
            self.run = compiled.run
            self.handles = compiled.function, compiled.packed_metadata, None, None, None


class _Listener(threading.local):
    on_launch: Callable[..., bool] | None = None


listener = _Listener()  # a pass that is being recorded takes over the launches of its thread


def launch(function: Any, programs: int, options: Options, *arguments: Any) -> bool:
    """Run a kernel on the current stream of its first argument's device. Complex tensors arrive as real pairs.

    A launch of no programs still compiles, so a later length finds it ready. Return whether the launch was new: only
    then need the caller compile what other lengths would launch next.
    """
    if INTERPRETED:
        if programs:
            launch_slowly(function, programs, options, arguments)
        return False
    if listener.on_launch is not None:
        return listener.on_launch(function, programs, options, arguments)
    return launch_now(function, programs, options, arguments)[1]


def launch_now(function: Any, programs: int, options: Options, arguments: tuple[Any, ...]) -> tuple[Launcher, bool]:
    """Small calls are bound by the host, so a launch that was seen before skips Triton's dispatch.

    Its key holds all that Triton specialises on, and no length.
    """
    tensors, lengths = _layouts[function.fn]
    device = arguments[0].get_device()
    kinds, raw, place = [function.fn, options, device, arguments[lengths:]], [*arguments], 0
    for tensor in arguments[:tensors]:
        if tensor is not None:
            raw[place] = address = tensor.data_ptr()
            kinds.append(tensor.dtype)
            kinds.append(16 * place + (address & 15))
        place += 1  # noqa: SIM113 (this is the hottest loop on the host)
    known = _compiled.get(key := tuple(kinds))
    if known is None:
        if len(_compiled) >= _REMEMBERED_LAUNCHES:
            _compiled.clear()
        _compiled[key] = known = Launcher(launch_slowly(function, programs, options, arguments))
        return known, True
    if programs and is_profiled():
        known.compiled[programs, 1, 1](*raw, stream=known.stream_of(device))
    elif programs:
        known.run(programs, 1, 1, known.stream_of(device), *known.handles, *raw)
    return known, False


def splits(call: Call) -> bool:
    """Whether to take three products. One, of scaled float16, is as exact as any of the lower precisions."""
    return call.precision == "float32"


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def fitted(size: int, largest: int) -> int:
    """The power of two from 16 to `largest` that best covers a size."""
    return min(max(1 << (size - 1).bit_length(), 16), largest)


@functools.cache
def row_tile(dim: int, fused: bool = True) -> tuple[int, int, Options]:
    """Rows, columns and options for a kernel that holds whole kets in registers, up to eight entries a thread.

    Multiply-adds that are `fused` leave a residue of terms that should cancel.
    """
    block = fitted(dim, 2048)
    entries = 512 if dim % 16 else 1024  # narrow loads spread a thread over more rows, and each row has its addresses
    # Left to choose, the assembler spills to fit more programs on sm_80.
    options = Options(max(block // 256, 4), enable_fp_fusion=fused, maxnreg=168)
    return max(entries // block, 1), block, options


def short_of_registers(device: torch.device, dim: int) -> bool:
    """Whether a thread must hold a product's operands, or the many addresses of narrow loads, beside its sums."""
    return not limits(device).hopper or dim % 16 != 0


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(*shape, dtype=torch.float32)


def parts_of(numbers: Tensor) -> int:
    """How many real numbers each entry holds."""
    return 2 if numbers.is_complex() else 1
