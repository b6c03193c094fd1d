"""What the Jacobi solver of `csrc/eigen/jacobi.h` takes, and its build for CUDA, which is a library of its own."""

import ctypes
import functools
import importlib.util
from collections.abc import Mapping

import torch

from qlayers.backends import Call

# For each operation, the buffers that take the solver's values and its matrices.
OPERATIONS = {
    "eigh": ("values", "vectors"),
    **dict.fromkeys(
        ("entropy", "trace_norm", "root_trace", "entanglement_entropy", "nuclear_norm"), ("result", "slopes")
    ),
}
MAX_SIDE = 32  # on a GPU
_MAX_SIDE_ON_CPU = 128


def _shape(sizes: Mapping[str, int]) -> tuple[int, int]:
    return (sizes["dim"], sizes["dim"]) if "dim" in sizes else (sizes["rows"], sizes["columns"])


def refusal(operation: str, sizes: Mapping[str, int], device: torch.device) -> str | None:
    rotates = operation == "nuclear_norm"
    side = (max if rotates else min)(_shape(sizes))
    limit = MAX_SIDE if device.type == "cuda" else _MAX_SIDE_ON_CPU // (2 if rotates else 1)
    if side > limit:
        return f"its solver takes sides up to {limit}"
    if side > MAX_SIDE * max(1, sizes["batch"]):
        return "so few large matrices would leave most lanes of its solver idle"
    return None


@functools.cache
def cuda_library() -> ctypes.CDLL | None:
    """The library that `setup.py` builds where there is nvcc. It lies where a module of its name would."""
    spec = importlib.util.find_spec("_qlayers_cuda")
    if spec is None or spec.origin is None:
        return None
    library = ctypes.CDLL(spec.origin)
    text, number, size, address = ctypes.c_char_p, ctypes.c_int, ctypes.c_longlong, ctypes.c_void_p
    library.qlayers_jacobi.argtypes = [text, number, size, size, size, address, address, address, number, address]
    library.qlayers_jacobi_probe.argtypes = [number]
    library.qlayers_jacobi.restype = library.qlayers_jacobi_probe.restype = library.qlayers_source.restype = text
    return library


@functools.cache
def obstacle(device: torch.device, source: str) -> str | None:
    try:
        library = None if torch.version.hip else cuda_library()
    except (OSError, AttributeError) as error:
        return f"the CUDA library does not load ({error}); reinstall qlayers"
    if library is None or library.qlayers_source().decode() != source:
        return "the CUDA library is not built from these sources; install qlayers with nvcc on the PATH"
    with torch.cuda.device(device):
        problem = library.qlayers_jacobi_probe(torch.cuda.current_device())
    return None if problem is None else f"the CUDA library cannot run: {problem.decode()}"


def solve(operation: str, call: Call) -> None:
    library, matrices = cuda_library(), call.matrices
    assert library is not None
    if matrices.numel() == 0:
        return
    job = operation.encode(), matrices.dtype == torch.complex128, call.batch, *_shape(vars(call))
    tensors = matrices, *[getattr(call, name) for name in OPERATIONS[operation]]
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    with torch.cuda.device(matrices.device):
        problem = library.qlayers_jacobi(
            *job, *addresses, matrices.get_device(), torch.cuda.current_stream().cuda_stream
        )
    if problem is not None:
        raise RuntimeError(f"the Jacobi kernel did not start: {problem.decode()}")
