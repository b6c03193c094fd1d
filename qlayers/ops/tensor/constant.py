"""A matrix that follows from its sizes alone.

- "zeros".
- "range": 0, 1, 2 and so on, row by row.
- "identities": identity matrices, one under another, with the columns scaled to length one.
- "upper": two above the diagonal and one on it. It turns a matrix into one whose Hermitian part mirrors its upper half.
"""

import torch
from torch import Tensor

from qlayers.runtime.record import ANCHOR, Buffer, Operation, register
from qlayers.runtime.sizes import at_least_one


def constant(anchor: Tensor, pattern: str, height: int, width: int, dtype: str) -> Tensor:
    target, device = getattr(torch, dtype), anchor.device
    if pattern == "zeros":
        return torch.zeros(height, width, dtype=target, device=device)
    if pattern == "range":
        return torch.arange(height * width, device=device).view(height, width).to(target)
    row, column = torch.arange(height, device=device).unsqueeze(-1), torch.arange(width, device=device)
    if pattern == "upper":
        return ((column - row).sign() + 1).to(target)
    ones = (row % at_least_one(width) == column).to(target.to_real())
    return (ones * ones.sum(0).clamp_min(1).rsqrt()).to(target)


CONSTANT = register(
    Operation(
        "constant",
        constant,
        operands={"anchor": ANCHOR},
        options={
            "pattern": ("zeros", "range", "identities", "upper"),
            "height": (12,),
            "width": (5,),
            "dtype": ("float32", "complex64"),
        },
        results={"result": Buffer("height width", "dtype")},
        follows_precision=False,
        invariant=lambda result: result,
    )
)
