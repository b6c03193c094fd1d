"""`pool`, and then the maximum over the positions that count. No position's result is stored."""

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.formulas import maximum
from qlayers.ops.pool.pool import POOL, at_most_one, picked, pooling_operands, shares_and_picks, weighted_sums
from qlayers.runtime.record import Buffer, Operation, Work, register
from qlayers.runtime.tensors import is_readable


def _from_winners(values: Tensor, shares: Tensor, picks: Tensor, over: Tensor, bounded: bool) -> Tensor:
    """The same maximum, with derivatives taken only of the positions that reach it."""
    pooled = weighted_sums(values.detach(), shares.detach(), picks).masked_fill_(~over[..., None, None], -torch.inf)
    pooled = pooled.clamp_max_(1) if bounded else pooled
    best, (positions, windows, features) = pooled.amax(-3, True), pooled.shape[-3:]
    sets, feature = (pooled == best.masked_fill(best == -torch.inf, torch.nan)).view(-1, features).nonzero().unbind(1)
    shares, picks = [x.flatten(0, -2).index_select(0, sets) for x in (shares, picks)]
    entries = picked(values.flatten(), torch.where(picks < 0, -1, picks * features + feature[:, None]))
    terms, places = (shares * entries).sum(-1), (sets // (positions * windows) * windows + sets % windows) * features
    ties = torch.bincount(places + feature, minlength=best.numel()).clamp_min(1)
    change = terms.new_zeros(best.numel()).index_add(0, places + feature, terms - terms.detach()) / ties
    return torch.where(over.any(-1)[..., None, None], (best + change.view_as(best)).squeeze(-3), 0)


def pool_max(
    values: Tensor,
    sizes: Tensor | None,
    picks: Tensor,
    weights: Tensor | None,
    over: Tensor,
    weighting: str,
    bounded: bool,
) -> Tensor:
    shares, picks = shares_and_picks(values, sizes, torch.where(over[..., None, None], picks, -1), weights, weighting)
    if is_readable(values) and picks.numel() and values.numel():
        return _from_winners(values, shares, picks, over, bounded)
    pooled = at_most_one(weighted_sums(values, shares, picks), bounded)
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
