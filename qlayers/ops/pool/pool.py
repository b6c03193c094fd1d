"""The pooling primitive: each set is Σ_k c_k values[picks_k] over its tokens.

A negative pick, or a row of size zero, is padding. The coefficients come from the weights or, under "norm", from the
sizes of the rows. `bounded` says that the result is a mean of probabilities, which rounding must not lift above one.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from qlayers.ops import operands
from qlayers.ops.formulas import coefficients
from qlayers.runtime.record import Buffer, Operand, Operation, Work, register
from qlayers.runtime.tensors import certain, is_readable

_LARGEST_GATHER = 2**21


def picked(rows: Tensor, picks: Tensor) -> Tensor:
    """rows[picks], and zero at a negative pick."""
    padded = pad(rows, (0, 0) * (rows.ndim - 1) + (1, 0))
    return padded.index_select(0, (picks.flatten() + 1).clamp_min(0)).view(*picks.shape, *rows.shape[1:])


def sizes_of_tokens(sizes: Tensor | None, picks: Tensor, dtype: torch.dtype) -> Tensor:
    return (picks >= 0).to(dtype) if sizes is None else picked(sizes, picks)


def at_most_one(pooled: Tensor, bounded: bool) -> Tensor:
    return pooled - (pooled.detach() - 1).clamp_min(0) if bounded else pooled


def shares_and_picks(
    values: Tensor, sizes: Tensor | None, picks: Tensor, weights: Tensor | None, weighting: str
) -> tuple[Tensor, Tensor]:
    """Each token's coefficient, and its pick, which is −1 for all padding."""
    norms = sizes_of_tokens(sizes, picks, values.dtype)
    return coefficients(norms, weights, weighting), torch.where(norms == 0, -1, picks)


def weighted_sums(values: Tensor, shares: Tensor, picks: Tensor) -> Tensor:
    sets, features = picks.shape[:-1], values.shape[1]
    if is_readable(values) and picks.numel() and features:  # skip the padding
        tokens = (picks.flatten() >= 0).nonzero().squeeze(1)
        rows, shares = picks.flatten()[tokens], shares.flatten().index_select(0, tokens)
        if not (values.requires_grad or shares.requires_grad):  # it stores no token's row, but has no second derivative
            offsets = torch.searchsorted(tokens, torch.arange(sets.numel(), device="cpu") * picks.shape[-1])
            return embedding_bag(rows, values, offsets, mode="sum", per_sample_weights=shares).view(*sets, features)
        terms = shares.unsqueeze(-1) * values.index_select(0, rows)
        return terms.new_zeros(sets.numel(), features).index_add(0, tokens // picks.shape[-1], terms).view(*sets, -1)
    if certain(picks.shape[-1] <= 64) and certain(picks.numel() * features > _LARGEST_GATHER):
        pairs = zip(shares.unsqueeze(-1).unbind(-2), picks.unbind(-1), strict=True)
        return sum([share * picked(values, pick) for share, pick in pairs], values.new_zeros(()))
    return (shares.unsqueeze(-1) * picked(values, picks)).sum(-2)


def pool(
    values: Tensor, sizes: Tensor | None, picks: Tensor, weights: Tensor | None, weighting: str, bounded: bool
) -> Tensor:
    return at_most_one(weighted_sums(values, *shares_and_picks(values, sizes, picks, weights, weighting)), bounded)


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
