"""`mixture_weights` for flat tokens, of which `offsets` says where each set starts."""

import torch

from qlayers.ops import operands
from qlayers.ops.pool.pool_segments import POOL_SEGMENTS, shares_in_segments
from qlayers.runtime.record import Buffer, Operand, Operation, register

SEGMENT_WEIGHTS = register(
    Operation(
        "segment_weights",
        shares_in_segments,
        operands={
            "norms": Operand("tokens", (torch.float32,), draw=operands.positive),
            "weights": POOL_SEGMENTS.operands["weights"],
            "offsets": POOL_SEGMENTS.operands["offsets"],
        },
        options={"weighting": ("trace", "norm")},
        results={"result": Buffer("tokens", torch.float32)},
        follows_precision=False,
    )
)
