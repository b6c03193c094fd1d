"""The batched Jacobi solver of `csrc/jacobi.h`: in the C++ extension for CPUs, and in a library of its own for CUDA."""

import ctypes
import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from qlayers import backends

KINDS = ("eigen", "entropy", "trace_norm", "entanglement")
MAX_SIDE = 32


@functools.cache
def cuda_library() -> ctypes.CDLL | None:
    """The library that `setup.py` builds where there is nvcc. It lies where a module of its name would."""
    spec = importlib.util.find_spec("_qlayers_cuda")
    if spec is None or spec.origin is None:
        return None
    library = ctypes.CDLL(spec.origin)
    number, size, address = ctypes.c_int, ctypes.c_longlong, ctypes.c_void_p
    library.qlayers_jacobi.argtypes = [number, number, size, size, size, address, address, address, number, address]
    library.qlayers_jacobi_probe.argtypes = [number]
    library.qlayers_jacobi.restype = library.qlayers_jacobi_probe.restype = ctypes.c_char_p
    return library


def obstacle(device: torch.device) -> str | None:
    """Say why the solver cannot run on the device, or return None if it can."""
    return _cuda_obstacle(device) if device.type == "cuda" else backends.obstacle("native", device)


@functools.cache
def _cuda_obstacle(device: torch.device) -> str | None:
    try:
        library = None if torch.version.hip else cuda_library()
    except OSError as error:
        return f"the CUDA library does not load: {error}"
    if library is None:
        return "the CUDA library is not built; install qlayers with nvcc on the PATH"
    with torch.cuda.device(device):
        problem = library.qlayers_jacobi_probe(torch.cuda.current_device())
    return None if problem is None else f"the CUDA library cannot run: {problem.decode()}"


def serves(matrices: Tensor, wanted: str | None) -> bool:
    """Whether this solver takes the matrices, rather than torch's."""
    if wanted == "reference":
        return False
    reason = obstacle(matrices.device)
    if reason and wanted == "native":
        raise RuntimeError(f"use_backend('native') cannot serve this call: {reason}. 'reference' serves any call")
    return reason is None and matrices.numel() > 0 and min(matrices.shape[-2:]) <= MAX_SIDE


def solve(kind: str, matrices: Tensor, values: Tensor, results: Tensor | None) -> None:
    """Fill `values` and `results` as `Kind` in `csrc/jacobi_job.h` says. All are plain C arrays of one precision."""
    rows, columns = matrices.shape[-2:]
    if not matrices.is_complex() or matrices.element_size() < 8 or (rows != columns and kind != "entanglement"):
        raise ValueError(f"{kind} needs square complex matrices, got {matrices.dtype} {list(matrices.shape)}")
    job = KINDS.index(kind), matrices.dtype == torch.complex128, matrices.numel() // (rows * columns), rows, columns
    if matrices.is_cpu:
        native: Any = backends.load("native")
        return native.extension.solve(native.level, torch.get_num_threads(), *job, matrices, values, results)
    library = cuda_library()
    assert library is not None
    addresses = matrices.data_ptr(), values.data_ptr(), None if results is None else results.data_ptr()
    with torch.cuda.device(matrices.device):
        stream = torch.cuda.current_stream().cuda_stream
        problem = library.qlayers_jacobi(*job, *addresses, matrices.device.index, stream)
    if problem is not None:
        raise RuntimeError(f"the Jacobi kernel did not start: {problem.decode()}")
