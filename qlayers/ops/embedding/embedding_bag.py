"""`embedding` and then `superpose`, with no ket of a token stored."""

from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.embedding.embedding import EMBEDDING, embedding
from qlayers.ops.kets.superpose import SUPERPOSE, superpose
from qlayers.runtime.record import Operation, register


def bag(
    amplitude: Tensor,
    phase: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    weighting: str,
    shortest: float,
) -> Tensor:
    return superpose(embedding(amplitude, phase, ids, mask, shortest), None, weights, mask, weighting)


EMBEDDING_BAG = register(
    Operation(
        "embedding_bag",
        bag,
        operands={
            **operands.TABLES,
            "ids": operands.ids("... tokens"),
            "weights": operands.WEIGHTS,
            "mask": operands.mask("... tokens"),
        },
        options={**SUPERPOSE.options, **EMBEDDING.options},
        results=SUPERPOSE.results,
        kept=SUPERPOSE.kept,
        follows_precision=False,
    )
)
