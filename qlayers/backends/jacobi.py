"""What the spectral solver of `csrc/eigen/` takes, and its CUDA kernel, which is compiled at first use."""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import torch

from qlayers.backends import Call, KernelFailure, cuda_driver, nvrtc, sources

# In the order of `Kind` and `Rule` in csrc/eigen/jacobi_job.h.
OPERATIONS = ("eigh", "spectral_sum", "entanglement_entropy", "nuclear_norm")
_RULES = ("entropy", "absolute", "power", "renyi")
MAX_SIDE = 32  # on a GPU
_MAX_SIDE_ON_CPU = 128
_WARP, _COLUMNS = 32, 4  # `kWarp` and `kColumns`
_MAX_BLOCKS = 2**20  # past these, a team takes several matrices in turn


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


class Launch(ctypes.Structure):
    """`jacobi::Launch` of csrc/eigen/jacobi_threads.h."""

    _fields_ = (("team_size", ctypes.c_int), ("teams", ctypes.c_int), ("blocks", ctypes.c_uint))


def _shape(sizes: Mapping[str, int]) -> tuple[int, int]:
    return (sizes["dim"], sizes["dim"]) if "dim" in sizes else (sizes["rows"], sizes["columns"])


def surely_fits(operation: str, sizes: Mapping[str, Any]) -> bool:
    """Whether a GPU's solver takes these matrices, whatever those sizes turn out to be that a tracer left open."""
    return (all if operation == "nuclear_norm" else any)([type(x) is int and x <= MAX_SIDE for x in _shape(sizes)])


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


def workspace(job: Job) -> int:
    """`Job::workspace`: the number of doubles that the threads of one matrix share."""
    side, parts, singular = min(job.rows, job.columns), 1 + job.is_complex, OPERATIONS[job.kind] == "nuclear_norm"
    pitch = (job.rows + job.columns if singular else max(side, _COLUMNS)) | 1
    weighted = 0 if not job.weights.data else parts * _COLUMNS if job.rows > job.columns else pitch + 2
    return side * ((0 if singular else pitch) + parts * (pitch + 1) + 2 + weighted)


def launch_of(job: Job) -> Launch:
    """A block is one warp. It holds as many teams as fit, each with a thread for every row of its matrix."""
    team_size = max(2, 1 << (min(job.rows, job.columns) - 1).bit_length())
    teams = _WARP // team_size
    return Launch(team_size, teams, min(-(-job.batch // teams), _MAX_BLOCKS))


def image(capability: int, is_complex: bool) -> bytes:
    try:
        files = sources.cuda_files()
    except OSError as error:
        raise KernelFailure(f"lacks its source ({error}); reinstall qlayers") from error
    return nvrtc.build(files, capability, [f"-DJACOBI_COMPLEX={'true' if is_complex else 'false'}"])


@functools.cache
def _function(device: torch.device, is_complex: bool) -> cuda_driver.Function | str:
    """The loaded kernel, or why there is none. The self-check asks first, so never while a CUDA graph is captured."""
    major, minor = torch.cuda.get_device_capability(device)
    try:
        return cuda_driver.Function(image(10 * major + minor, is_complex), "jacobi_kernel", device.index)
    except KernelFailure as failure:
        return str(failure)


def obstacle() -> str | None:
    """Anything else that stands in the way shows at the first use, as a `KernelFailure` with its cause."""
    return "its solver needs an NVIDIA GPU" if torch.version.hip else None


def starts(device: torch.device, is_complex: bool) -> bool:
    """False if the kernel cannot be compiled or loaded. This is its first use, unless no such GPU is at hand."""
    return device.type != "cuda" or (torch.cuda.is_available() and not isinstance(_function(device, is_complex), str))


def solve(operation: str, call: Call) -> None:
    matrices = call.matrices
    if matrices.numel() == 0:
        return
    function = _function(matrices.device, matrices.is_complex())
    if isinstance(function, str):
        raise KernelFailure(function)
    job = job_of(operation, call)
    launch, stream = launch_of(job), torch.cuda.current_stream(matrices.device).cuda_stream
    function.launch(launch.blocks, _WARP, 8 * launch.teams * workspace(job), stream, job, launch)
