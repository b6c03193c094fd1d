"""The coefficient of each token of a mixture, from the tokens' norms, which are zero for padding."""

import torch

from qlayers.ops import operands
from qlayers.ops.formulas import coefficients
from qlayers.runtime.record import Buffer, Operand, Operation, register

MIXTURE_WEIGHTS = register(
    Operation(
        "mixture_weights",
        coefficients,
        operands={
            "norms": Operand("... tokens", (torch.float32,), draw=operands.positive),
            "weights": operands.WEIGHTS,
        },
        options={"weighting": ("trace", "norm", "given", "length")},
        results={"result": Buffer("... tokens", torch.float32)},
        follows_precision=False,
    )
)
