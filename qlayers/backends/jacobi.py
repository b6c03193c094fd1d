"""What the spectral solver of `csrc/eigen/` takes, and its build for CUDA, which is a library of its own."""

import ctypes
import functools
import importlib.util
from collections.abc import Mapping

import torch

from qlayers.backends import Call

# In the order of `Kind` and `Rule` in csrc/eigen/jacobi_job.h.
OPERATIONS = ("eigh", "spectral_sum", "entanglement_entropy", "nuclear_norm")
_RULES = ("entropy", "absolute", "power", "renyi")
MAX_SIDE = 32  # on a GPU
_MAX_SIDE_ON_CPU = 128


class Array(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("is_double", ctypes.c_int))


class Job(ctypes.Structure):
    """`jacobi::Job` of csrc/eigen/jacobi_job.h."""

    _fields_ = (
        *[(name, ctypes.c_int) for name in ("kind", "rule", "is_complex")],
        ("alpha", ctypes.c_double),
        *[(name, ctypes.c_longlong) for name in ("batch", "rows", "columns")],
        *[(name, Array) for name in ("input", "weights", "values", "matrices", "weight_slopes")],
    )


def _shape(sizes: Mapping[str, int]) -> tuple[int, int]:
    return (sizes["dim"], sizes["dim"]) if "dim" in sizes else (sizes["rows"], sizes["columns"])


def refusal(operation: str, sizes: Mapping[str, int], device: torch.device) -> str | None:
    singular = operation == "nuclear_norm"
    side = (max if singular else min)(_shape(sizes))
    limit = MAX_SIDE if device.type == "cuda" else _MAX_SIDE_ON_CPU
    if side > limit:
        return f"its solver takes sides up to {limit}"
    # A CPU solves one matrix in the time of a whole vector of them. These are the sides at which torch catches up.
    if min(_shape(sizes)) > (24 if singular else 32) * (1 + max(1, sizes["batch"])):
        return "so few large matrices would leave most lanes of its solver idle"
    return None


def job_of(operation: str, call: Call) -> Job:
    values = vars(call)
    outputs = ("values", "vectors") if operation == "eigh" else ("result", "slopes")
    tensors = [values.get(name) for name in ("matrices", "weights", *outputs, "weight_slopes")]
    arrays = [Array() if x is None else Array(x.data_ptr(), x.dtype.to_real() == torch.float64) for x in tensors]
    kind, rule, alpha = OPERATIONS.index(operation), _RULES.index(values.get("rule", "entropy")), values.get("alpha", 1)
    return Job(kind, rule, call.matrices.is_complex(), alpha, call.batch, *_shape(values), *arrays)


@functools.cache
def cuda_library() -> ctypes.CDLL | None:
    """The library that `setup.py` builds where there is nvcc. It lies where a module of its name would."""
    spec = importlib.util.find_spec("_qlayers_cuda")
    if spec is None or spec.origin is None:
        return None
    library = ctypes.CDLL(spec.origin)
    text, number = ctypes.c_char_p, ctypes.c_int
    library.qlayers_jacobi.argtypes = [Job, number, ctypes.c_void_p]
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
    with torch.cuda.device(matrices.device):
        stream = torch.cuda.current_stream().cuda_stream
        problem = library.qlayers_jacobi(job_of(operation, call), matrices.get_device(), stream)
    if problem is not None:
        raise RuntimeError(f"the Jacobi kernel did not start: {problem.decode()}")
