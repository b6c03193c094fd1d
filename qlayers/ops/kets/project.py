"""⟨v|ρ|v⟩ over one subsystem, for one mixture and many vectors: the small matrices of the other subsystems.

`positions` and `inner` count the values of what lies before and after that subsystem.
"""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import unit, weighted_rows
from qlayers.ops.overlap.mixture_overlap import OPTIONS
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operand, Operation
from qlayers.runtime.tensors import contract


def project(vectors: Tensor, state: Tensor, weights: Tensor | None, mask: Tensor | None, weighting: str) -> Tensor:
    rows, shares = weighted_rows(state.flatten(1), weights, mask, weighting)
    images = contract("...d,radc->...rac", unit(vectors).conj(), rows.reshape(state.shape)).flatten(-2)
    return contract("...ri,...rj->...ij", shares.unsqueeze(-1) * images, images.conj())


PROJECT = register(
    Operation(
        "project",
        project,
        operands={
            "vectors": Operand("... dim", operands.COMPLEX),
            "state": Operand("tokens positions dim inner", operands.COMPLEX),
            "weights": operands.WEIGHTS._replace(axes="tokens"),
            "mask": operands.mask("tokens"),
        },
        options=OPTIONS,
        results={"result": Buffer("... positions*inner positions*inner", torch.complex64)},
        kept={
            "norms": Buffer("tokens", torch.float32),
            "vector_norms": Buffer("...", torch.float32),
            "amplitudes": Buffer("... 2 tokens positions inner", torch.float32),
        },
        follows_precision=False,
    )
)
