"""The arithmetic that the user has asked torch for, and how far its rounding reaches."""

from typing import Literal

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.runtime.record import DOUBLE

# The least exact arithmetic that the user allows in matrix products.
Precision = Literal["float32", "tf32", "bfloat16", "float16"]
# How far below zero rounding can leave a probability of a state of trace one. Above one it reaches four times as far.
ROUNDING: dict[Precision, float] = {"float32": 2.0**-19, "tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_LIBRARIES = {"cpu": "mkldnn", "cuda": "cuda"}  # whose setting for matrix products counts


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = device_type in _LIBRARIES and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


@_torch.run_while_tracing
def precision_in_force(device_type: str, autocast: torch.dtype | None = None) -> Precision:
    """A traced call passes the dtype of the autocast under which it was traced."""
    if device_type not in _LIBRARIES:
        return "float32"
    if autocast is not None or torch.is_autocast_enabled(device_type):
        return "bfloat16" if (autocast or torch.get_autocast_dtype(device_type)) is torch.bfloat16 else "float16"
    # Unlike get_float32_matmul_precision, this also answers after the newer per-library settings were used.
    setting = _torch.fp32_precision(_LIBRARIES[device_type], "matmul")
    return "bfloat16" if setting == "bf16" else "tf32" if setting == "tf32" else "float32"


def rounding_of(values: Tensor) -> float:
    if values.dtype in DOUBLE:
        return 2.0**-46
    return ROUNDING[precision_in_force(values.device.type, autocast_dtype(values.device.type))]
