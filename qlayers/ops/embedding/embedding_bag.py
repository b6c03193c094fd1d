"""`embedding` and then `superpose`, with no ket of a token stored."""

from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.embedding.embedding import EMBEDDING, NO_PADDING, embedding, without_padding
from qlayers.ops.kets.superpose import SUPERPOSE, superpose
from qlayers.runtime.record import Operation, register


def bag(
    amplitude: Tensor,
    phase: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    weighting: str,
    padding: int,
    shortest: float,
) -> Tensor:
    mask = without_padding(ids, mask, padding)
    kets = embedding(amplitude, phase, None, ids, None, mask, NO_PADDING, shortest)
    return superpose(kets, None, weights, mask, weighting)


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
