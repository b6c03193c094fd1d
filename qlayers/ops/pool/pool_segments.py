"""`pool` for flat tokens, of which `offsets` says where each set starts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.ops.pool.pool import POOL, at_most_one, picked, pooling_operands, sizes_of_tokens
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, Work, register


def owners(offsets: Tensor, count: int) -> Tensor:
    """The set of each of so many tokens; −1 if there is none."""
    return torch.searchsorted(offsets.contiguous(), torch.arange(count, device=offsets.device), right=True) - 1


def _sums(terms: Tensor, owner: Tensor, sets: int) -> Tensor:
    return terms.new_zeros((sets + 1, *terms.shape[1:])).index_add(0, owner + 1, terms)[1:]


def shares_in_segments(norms: Tensor, weights: Tensor | None, offsets: Tensor, weighting: str) -> Tensor:
    """`formulas.coefficients` for flat tokens."""
    owner, sets = owners(offsets, norms.shape[0]), offsets.shape[0]
    if weighting == "norm":
        peaks = pad(norms.new_zeros(sets), (1, 0)).scatter_reduce(0, owner + 1, norms.detach(), "amax")
        weights = (norms - peaks[owner + 1]).exp()
    weights = torch.where(norms == 0, 0, torch.ones_like(norms) if weights is None else weights)
    if weighting == "given":
        return weights
    total = picked(_sums(weights, owner, sets), owner)
    return weights / torch.where(total == 0, torch.inf, total)


def pool_segments(
    values: Tensor,
    sizes: Tensor | None,
    picks: Tensor,
    weights: Tensor | None,
    offsets: Tensor,
    weighting: str,
    bounded: bool,
) -> Tensor:
    norms = sizes_of_tokens(sizes, picks, values.dtype)
    terms = shares_in_segments(norms, weights, offsets, weighting)[:, None] * picked(
        values, torch.where(norms == 0, -1, picks)
    )
    return at_most_one(_sums(terms, owners(offsets, picks.shape[0]), offsets.shape[0]), bounded)


def _offsets(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randint(sizes["tokens"] + 1, tuple(shape), generator=generator).sort().values * (
        torch.arange(shape[0]) > 0
    )


def work(batch: int, tokens: int, rows: int, features: int) -> Work:
    return Work(tokens * features, batch * features, rows * features, tokens)


POOL_SEGMENTS = register(
    Operation(
        "pool_segments",
        pool_segments,
        operands={**pooling_operands("tokens"), "offsets": Operand("batch", (torch.int64,), draw=_offsets)},
        options=POOL.options,
        results={"result": Buffer("batch features", torch.float32)},
        kept={"norms": Buffer("tokens", torch.float32, for_backward=True)},
        follows_precision=False,
        work=work,
    )
)
