"""The matrix of a mixture, packed as the one real matrix Re ρ + Im ρ. Then tr(ρA) is a real dot product."""

import torch
from torch import Tensor

from qlayers.ops.kets.density import DENSITY, density
from qlayers.ops.operands import padded
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operation, Work


def gram(kets: Tensor, weights: Tensor | None, mask: Tensor | None, weighting: str) -> Tensor:
    matrices = density(kets, weights, mask, weighting)
    return matrices.real + matrices.imag


def work(batch: int, tokens: int, dim: int, real: bool = False) -> Work:
    kets = batch * tokens
    if real:  # one real product forward and one backward, where complex kets take two each way
        return Work(2 * kets * dim * padded(dim) / 3, batch * dim * dim + 0.75 * kets * dim, 0, kets)
    return Work(4 * kets * dim * padded(dim) / 3, batch * dim * dim + 1.5 * kets * dim, 0, kets)


GRAM = register(
    Operation(
        "gram",
        gram,
        operands=DENSITY.operands,
        options=DENSITY.options,
        results={"result": Buffer("... dim dim", torch.float32)},
        kept=DENSITY.kept,
        work=work,
    )
)
