"""`pool`, and then the maximum over the positions that count. No position's result is stored."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import maximum
from qlayers.ops.pool.pool import POOL, pool, pooling_operands
from qlayers.runtime.record import Buffer, Operation, Work, register


def pool_max(
    values: Tensor,
    sizes: Tensor | None,
    picks: Tensor,
    weights: Tensor | None,
    over: Tensor,
    weighting: str,
    bounded: bool,
) -> Tensor:
    pooled = pool(values, sizes, torch.where(over[..., None, None], picks, -1), weights, weighting, bounded)
    return maximum(pooled.flatten(-2), over).unflatten(-1, pooled.shape[-2:])


_TOKENS = "... positions windows tokens"


def work(batch: int, positions: int, windows: int, tokens: int, rows: int, features: int) -> Work:
    sets = batch * positions * windows
    return Work(sets * tokens * features, batch * windows * features, rows * features, sets * tokens)


POOL_MAX = register(
    Operation(
        "pool_max",
        pool_max,
        operands={**pooling_operands(_TOKENS), "over": operands.mask("... positions", optional=False)},
        options=POOL.options,
        results={"result": Buffer("... windows features", torch.float32, for_backward=True)},
        kept={
            "norms": Buffer(_TOKENS, torch.float32, for_backward=True),
            "winners": Buffer("... windows features", torch.int32, for_backward=True),
        },
        follows_precision=False,
        work=work,
    )
)
