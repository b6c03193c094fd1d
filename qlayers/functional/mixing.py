"""Mixing states into density matrices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers.functional import sets
from qlayers.functional.kets import Weights
from qlayers.planning.chain.link import POSITIVE, TRUE, Link
from qlayers.planning.chain.pools import Mix, Normalize, Segments, Windows
from qlayers.planning.chain.views import Index
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.states import DensityMatrix, State, tables
from qlayers.states.aliasing import Shared, keep
from qlayers.states.arguments import as_state, parent_link
from qlayers.states.density_matrix import state_of

Window = int | Sequence[int] | None
_NEGATIVE = "weights of a mixture must not be negative; for scores or log-weights pass weights.softmax(-1)"


def checked_window(window: int | Sequence[int]) -> int | tuple[int, ...]:
    several = isinstance(window, (tuple, list, range))
    given: tuple[Any, ...] = tuple(window) if isinstance(window, (tuple, list, range)) else (window,)
    lengths = tuple([checks.integer("each window", length) for length in given])
    if not lengths or min(lengths) < 1:
        raise ValueError(f"window must hold at least one token, got {window!r}; None mixes the whole sequence")
    return lengths if several else lengths[0]


def checked_weighing(
    weights: Weights, mask: Tensor | None, tokens: tuple[int, ...], owner: Tensor
) -> tuple[Tensor | None, Tensor | None, str]:
    """The weights and the mask, each with as many axes as the tokens, and the weighting."""
    tokens = checks.widened(checks.widened(tokens, weights), mask)
    mask = checks.mask(mask, tokens, owner, expanded=False)
    checked, weighting = checks.weights(weights, tokens, owner, "trace", expanded=False)
    if checked is not None:
        checks.forbid_negative(checked, mask, _NEGATIVE)
    return checked, mask, weighting


def pooled(
    tokens: Link, shared: Shared, weighing: tuple[Any, Any, str], window: Any, offsets: Tensor | None, table: Any = None
) -> DensityMatrix:
    """The mixtures of checked tokens: over the last axis, in windows, or between offsets."""
    weights, mask, weighting = weighing
    if weights is not None or mask is not None:
        weights, mask = keep(weights, shared), keep(mask, shared)
    # The kernels scale the weights of true states. Any others are summed, and then divided by their trace.
    options = (weighting, TRUE) if tokens.kind == TRUE else ("given", POSITIVE)
    if offsets is not None:
        if window is not None:
            raise ValueError("window cannot be combined with offsets; pad the sets to [B, L] and pass a mask")
        offsets, longest = sets.checked_offsets(offsets, "the tokens", tokens.batch, tokens.held)
        link: Link = Segments(tokens, weights, mask, keep(offsets, shared), longest, *options)
    else:
        link = (
            Mix(tokens, weights, mask, *options) if window is None else Windows(tokens, weights, mask, *options, window)
        )
    link = link if tokens.kind == TRUE else Normalize(link)
    state = state_of(link, shared)
    if table is not None and state._link is link:
        state._table = table
    return state


@entry
def mix(
    states: State,
    weights: Weights = None,
    mask: Tensor | None = None,
    window: Window = None,
    *,
    offsets: Tensor | None = None,
) -> DensityMatrix:
    """Mix tokens into ρ = Σ_l w_l ψ_l ψ_l†, with unit ψ_l, scaled to trace one. Nothing is computed until ρ is used.

    Args:
        states: pure states `[..., L, D]`; zero kets are padding and carry no weight. A `DensityMatrix`
            `[..., L, D, D]` gives Σ_l w_l ρ_l, scaled to trace one.
        weights: `[..., L]` or `[L]`, not negative; "norm" for the masked softmax of the tokens' norms; None for equal
            weights. Tokens `[B, 1, L, D]` broadcast against weights `[B, T, L]`, and are measured once.
        mask: bool or integer `[..., L]` or `[L]`, nonzero where a token counts.
        window: a length n gives one mixture at each position t, of the tokens t to t + n − 1 (fewer at the end). A
            tuple of W lengths gives W at each position. The softmax and the trace are taken inside each window.
        offsets: `[B]`, where each set starts among flat tokens `[N, D]`, as in `nn.EmbeddingBag`. Weights and mask are
            then `[N]`. A jagged nested tensor of tokens needs no offsets.

    Returns:
        A `DensityMatrix` `[..., D, D]`, with a window `[..., L, D, D]`, with W windows `[..., L, W, D, D]`; zero where
        there is nothing to mix.

    Example:
        >>> import torch
        >>> mix(torch.eye(2), torch.tensor([3.0, 1.0])).to_dense().real
        tensor([[0.7500, 0.0000],
                [0.0000, 0.2500]])
        >>> mix(torch.randn(4, 10, 8), "norm", window=(1, 2, 3)).shape
        torch.Size([4, 10, 3, 8, 8])
        >>> mix(torch.randn(10, 8), offsets=torch.tensor([0, 7, 7])).trace()
        tensor([1., 0., 1.])
    """
    if sets.is_jagged(states):
        offsets, states, weights, mask = sets.unjagged(offsets, states=states, weights=weights, mask=mask)
    source, table = as_state("states", states, "[..., L, D]", 2), None
    shared: Shared = []
    tokens: Link
    if isinstance(source, Tensor) and (rows := tables.rows_behind(source)) is not None:
        table, tokens = rows[0], Index(rows[0]._chain, rows[1])
    else:
        tokens = parent_link(source, shared)
    if isinstance(source, DensityMatrix):
        table = None if torch.compiler.is_dynamo_compiling() else source._table
        if not tokens.batch:
            raise ValueError(
                f"states must have the shape [..., L, D, D], got {list(source.shape)}; join several with stack"
            )
        if isinstance(weights, str) and weights == "norm":
            raise ValueError("weights='norm' reads the lengths of kets, which a DensityMatrix lacks; pass a tensor")
    weighing: tuple[Any, Any, str] = None, None, "trace"
    if weights is not None or mask is not None:
        weighing = checked_weighing(weights, mask, tokens.batch, tokens.held)
    return pooled(tokens, shared, weighing, None if window is None else checked_window(window), offsets, table)
