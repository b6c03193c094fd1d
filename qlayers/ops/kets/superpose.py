"""unit(Σ_l c_l unit(ket_l)), from amplitudes and phases, or from real or complex kets with no phase."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.embedding.polar import polar
from qlayers.ops.formulas import coefficients, under_mask, unit, well_scaled
from qlayers.runtime.record import Buffer, Operand, Operation, register
from qlayers.runtime.tensors import times


def superpose(
    amplitude: Tensor, phase: Tensor | None, weights: Tensor | None, mask: Tensor | None, weighting: str
) -> Tensor:
    if phase is None:
        kets = amplitude.to(torch.promote_types(amplitude.dtype, torch.float32))
    else:
        kets = amplitude if amplitude.is_complex() else polar(amplitude, phase, mask)
    rows, squares, norms = well_scaled(under_mask(kets, mask))
    found = unit(times(rows, (coefficients(norms, weights, weighting) * squares.rsqrt()).unsqueeze(-1)).sum(-2))
    return found if found.is_complex() else polar(found, None, None)


SUPERPOSE = register(
    Operation(
        "superpose",
        superpose,
        operands={
            "amplitude": Operand("... tokens dim", (*operands.AMPLITUDES, *operands.COMPLEX)),
            "phase": Operand("... tokens dim", operands.AMPLITUDES, optional=True, like="amplitude"),
            "weights": operands.WEIGHTS,
            "mask": operands.mask("... tokens"),
        },
        options={"weighting": ("given", "norm")},
        results={"result": Buffer("... dim", torch.complex64, for_backward=True)},
        kept={"norms": operands.NORMS, "lengths": Buffer("...", torch.float32)},  # of the tokens, and of their sums
        follows_precision=False,
    )
)
