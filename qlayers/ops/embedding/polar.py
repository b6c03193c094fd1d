"""Kets from amplitudes and phases."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import under_mask
from qlayers.runtime.record import Buffer, Operand, Operation, register


def polar(amplitude: Tensor, phase: Tensor | None, mask: Tensor | None) -> Tensor:
    dtype = torch.promote_types(amplitude.dtype, torch.float32)
    amplitude = under_mask(amplitude, mask).to(dtype)
    if phase is None:
        return torch.complex(amplitude, torch.zeros_like(amplitude))
    phase = under_mask(phase, mask).to(dtype)
    # torch.polar has the wrong gradient at amplitudes of zero and below.
    return torch.complex(amplitude * phase.cos(), amplitude * phase.sin())


POLAR = register(
    Operation(
        "polar",
        polar,
        operands={
            "amplitude": Operand("... dim", operands.AMPLITUDES),
            "phase": Operand("... dim", operands.AMPLITUDES, optional=True, like="amplitude"),
            "mask": operands.mask("..."),
        },
        results={"result": Buffer("... dim", torch.complex64)},
        follows_precision=False,
    )
)
