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
_SETTINGS = {"cpu": torch.backends.mkldnn.matmul, "cuda": torch.backends.cuda.matmul}  # type: ignore[attr-defined]


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = device_type in _SETTINGS and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


@_torch.run_while_tracing
def precision(device_type: str, autocast: torch.dtype | None) -> Precision:
    if autocast is not None:
        return "bfloat16" if autocast is torch.bfloat16 else "float16"
    # Unlike get_float32_matmul_precision, this also answers after the newer per-library settings were used.
    setting = _SETTINGS[device_type].fp32_precision if device_type in _SETTINGS else None
    return "bfloat16" if setting == "bf16" else "tf32" if setting == "tf32" else "float32"


def rounding_of(values: Tensor) -> float:
    if values.dtype in DOUBLE:
        return 2.0**-46
    return ROUNDING[precision(values.device.type, autocast_dtype(values.device.type))]
