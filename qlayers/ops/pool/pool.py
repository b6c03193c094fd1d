"""The pooling primitive: each set is Σ_k c_k values[picks_k] over its tokens.

A negative pick, or a row of size zero, is padding. The coefficients come from the weights or, under "norm", from the
sizes of the rows. `bounded` says that the result is a mean of probabilities, which rounding must not lift above one.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.ops import operands
from qlayers.ops.formulas import coefficients
from qlayers.runtime.record import Buffer, Operand, Operation, Work, register
from qlayers.runtime.tensors import certain

_LARGEST_GATHER = 2**21


def picked(rows: Tensor, picks: Tensor) -> Tensor:
    """rows[picks], and zero at a negative pick."""
    return pad(rows, (0, 0) * (rows.ndim - 1) + (1, 0))[(picks + 1).clamp_min(0)]


def sizes_of_tokens(sizes: Tensor | None, picks: Tensor, dtype: torch.dtype) -> Tensor:
    return (picks >= 0).to(dtype) if sizes is None else picked(sizes, picks)


def at_most_one(pooled: Tensor, bounded: bool) -> Tensor:
    return pooled - (pooled.detach() - 1).clamp_min(0) if bounded else pooled


def pool(
    values: Tensor, sizes: Tensor | None, picks: Tensor, weights: Tensor | None, weighting: str, bounded: bool
) -> Tensor:
    norms = sizes_of_tokens(sizes, picks, values.dtype)
    shares, picks = coefficients(norms, weights, weighting).unsqueeze(-1), torch.where(norms == 0, -1, picks)
    if certain(picks.shape[-1] <= 64) and certain(picks.numel() * values.shape[1] > _LARGEST_GATHER):
        terms = zip(shares.unbind(-2), picks.unbind(-1), strict=True)
        return at_most_one(sum([share * picked(values, pick) for share, pick in terms], values.new_zeros(())), bounded)
    return at_most_one((shares * picked(values, picks)).sum(-2), bounded)


def pooling_operands(tokens: str) -> dict[str, Operand]:
    return {
        "values": Operand("rows features", (torch.float32,)),
        "sizes": Operand("rows", (torch.float32,), optional=True, draw=operands.positive),
        "picks": operands.picks(tokens),
        "weights": operands.WEIGHTS._replace(axes=tokens),
    }


def work(batch: int, tokens: int, rows: int, features: int) -> Work:
    return Work(batch * tokens * features, batch * features, rows * features, batch * tokens)


POOL = register(
    Operation(
        "pool",
        pool,
        operands=pooling_operands("... tokens"),
        options={"weighting": ("trace", "norm", "given"), "bounded": (False, True)},
        results={"result": Buffer("... features", torch.float32)},
        kept={"norms": operands.NORMS._replace(for_backward=True)},
        work=work,
        follows_precision=False,
    )
)
