"""Mixing states into density matrices."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers import _torch
from qlayers.functional import sets, tables
from qlayers.functional.kets import Weights
from qlayers.functional.windows import Window, checked_window
from qlayers.ops import formulas
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.repeats import collapsed, repeated_axes
from qlayers.runtime.tensors import broadcast, certain, divide, expand, known, may_hold
from qlayers.states import Dense, DensityMatrix, Pure, Shared, State, WeightedKets, pure
from qlayers.states.batched import Batched, keep
from qlayers.states.density import as_density, check_pair
from qlayers.states.weighted import from_rows

_NEGATIVE = "weights of a mixture must not be negative; for scores or log-weights pass weights.softmax(-1)"


def checked_weighing(
    weights: Weights, mask: Tensor | None, tokens: tuple[int, ...], owner: Tensor
) -> tuple[tuple[int, ...], Tensor | None, Tensor | None, str]:
    """The tokens' shape, once it has broadcast against the weights and the mask; those two; and the weighting."""
    if weights is None and mask is None:
        return tokens, None, None, "trace"
    tokens = checks.widened(checks.widened(tokens, weights), mask)
    mask = checks.mask(mask, tokens, owner)
    checked, weighting = checks.weights(weights, tokens, owner, "trace")
    if checked is not None:
        checks.forbid_negative(checked, mask, _NEGATIVE)
    return tokens, keep(checked), keep(mask), weighting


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
        window: n for one mixture at each position t, of the tokens t to t + n - 1 (fewer at the end), or W such
            lengths. The softmax and the trace are taken inside each window. Measuring reads each token once.
        offsets: `[B]`, where each set starts among flat tokens `[N, D]`, as in `nn.EmbeddingBag`. Weights and mask are
            then `[N]`. A jagged nested tensor of tokens brings its own.

    Returns:
        A `DensityMatrix` `[..., D, D]`, with a window `[..., L, D, D]`, with W windows `[..., L, W, D, D]`; zero where
        there is nothing to mix.

    Example:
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
    source = (
        states._intact() if isinstance(states, DensityMatrix) else pure.as_tokens("states", states, "[..., L, D]", 2)
    )
    held, own = pure.held(source), source.shape[:-1] if isinstance(source, Tensor) else source.batch_shape
    if not own:
        raise ValueError(
            f"states must have the shape [..., L, D, D], got {list(states.shape)}; join several with stack"
        )
    tokens, checked, mask, weighting = checked_weighing(weights, mask, own, held)
    lengths = None if window is None else checked_window(window)
    if offsets is not None:
        offsets = sets.checked_offsets(offsets, "states", tokens, held)
    if isinstance(source, DensityMatrix):
        if weighting == "norm":
            raise ValueError("weights='norm' reads the lengths of kets, which a DensityMatrix lacks; pass a tensor")
        return _mix_matrices(keep(source), tokens, checked, mask, lengths, offsets)
    shared = tokens is not own
    if isinstance(source, Tensor):
        if (rows := tables.rows_behind(source)) is not None:
            return tables.mix_rows(*rows, tokens, checked, mask, weighting, lengths, offsets)
        if axes := repeated_axes([source], len(own) - 1):
            source, shared = collapsed(source, axes), True
    source = pure.kept_tokens(source)
    if lengths is None and offsets is None and not shared:
        return WeightedKets(source, checked, mask, weighting)
    own = source.shape[:-1]
    read = _read_by_any(mask, own)
    each = WeightedKets(
        pure.map_factors(source, lambda x: x.unsqueeze(-2)), None, None if read is None else read.unsqueeze(-1)
    )
    sizes = pure.token_sizes(source, read, weighting)
    if lengths is None and offsets is None and not (_masks_unevenly(mask, own) and may_hold(~sizes.isfinite())):
        if checked is not None and mask is None and not may_hold(sizes == 0):
            return Shared(each, formulas.at_sum_one(checked))
        sizes = sizes.expand(tokens) if mask is None else torch.where(mask, sizes, 0)
        return Shared(each, formulas.coefficients(sizes, checked, weighting))
    return sets.pooled(
        each, sizes, _picks(tokens, mask if shared else None, held), checked, weighting, lengths, offsets
    )


def _read_by_any(mask: Tensor | None, own: tuple[int, ...]) -> Tensor | None:
    """Which tokens count in at least one of the mixtures that share them."""
    if mask is None:
        return None
    axes = [axis for axis, size in enumerate(own[:-1]) if size == 1]
    return mask.any(axes, keepdim=True) if axes else mask


def _masks_unevenly(mask: Tensor | None, own: tuple[int, ...]) -> bool:
    """Whether only some of the mixtures that share a token may mask it. A weight of zero would not keep a NaN out."""
    if mask is None:
        return False
    shared = [axis for axis, size in enumerate(own[:-1]) if certain(size == 1) and not certain(mask.shape[axis] == 1)]
    return any([not certain(mask.stride(axis) == 0) for axis in shared])


def _picks(tokens: tuple[int, ...], mask: Tensor | None, owner: Tensor) -> Tensor:
    picks = torch.arange(tokens[-1], device=owner.device).expand(tokens)
    return picks if mask is None else torch.where(mask, picks, -1)


def _mix_matrices(
    states: DensityMatrix,
    tokens: tuple[int, ...],
    weights: Tensor | None,
    mask: Tensor | None,
    window: int | tuple[int, ...] | None,
    offsets: Tensor | None,
) -> DensityMatrix:
    states, own = states._unpooled(), states.batch_shape
    if (read := _read_by_any(mask, own)) is not None:
        states = states._cleared(read)
    if window is not None or offsets is not None or _masks_unevenly(mask, own):
        total = sets.pooled(states, None, _picks(tokens, mask, states._held), weights, "given", window, offsets)
        traces = total._trace()
        return total._scaled(divide(torch.ones_like(traces), traces))
    traces = states.trace().expand(tokens)
    weights = torch.ones_like(traces) if weights is None else weights
    weights = weights if mask is None else torch.where(mask, weights, 0)
    shared = Shared(states, divide(weights, (weights * traces).sum(-1, True)), False)
    return shared._unpooled() if tokens == own else shared


def _stack_pure(states: list[Pure], stacked: Callable[[list[Tensor]], Tensor]) -> Pure:
    """Products that must be written out come at length one, since their own length may overflow."""
    alike = len({None if isinstance(state, Tensor) else (type(state), state.dims) for state in states}) == 1
    return pure.join(
        states if alike else [x if isinstance(x, Tensor) else pure.unit_factors(x) for x in states], stacked
    )


@entry
def stack(states: Sequence[State], dim: int = 0) -> State:
    """Join states along a new batch axis, like `torch.stack`, for example the steps of a recurrent cell.

    Args:
        states: states of one dimension, of any kinds; their batch axes broadcast.
        dim: the place of the new axis among the batch axes; -1 puts it last, where `mix` looks for tokens.

    Returns:
        Kets or a `ProductState` if all are pure, else a `DensityMatrix`, which is dense if any of them is.

    Example:
        >>> stack([mix(torch.randn(4, 2, 8)), torch.randn(4, 8)], dim=1)
        DensityMatrix(shape=[4, 2, 8, 8], 2 kets, dtype=torch.complex64, device=cpu)
    """
    if not isinstance(states, (tuple, list)) or not states:
        raise ValueError("states must be a list or tuple of at least one state")
    matrices = [as_density(f"states[{position}]", state) for position, state in enumerate(states)]
    shapes = [check_pair("states[0]", matrices[0], f"states[{i}]", rho) for i, rho in enumerate(matrices)]
    batch = broadcast("states", *shapes)
    if not -len(batch) - 1 <= dim <= len(batch):
        raise IndexError(f"dim must be a place among the batch axes, {-len(batch) - 1} to {len(batch)}, got {dim}")

    def stacked(tensors: Sequence[Tensor], own_axes: int) -> Tensor:
        return torch.stack([expand(x, batch, own_axes) for x in tensors], dim % (len(batch) + 1))

    if not any([isinstance(state, DensityMatrix) for state in states]):
        return _stack_pure(
            [pure.as_vectors("states", state, "[..., D]", 1) for state in states], lambda xs: stacked(xs, 1)
        )
    counts = [rho.num_kets for rho in matrices if rho.num_kets is not None]
    if len(counts) < len(matrices) or known(max(counts) > matrices[0].shape[-1]):
        return Dense(stacked([rho._matrices() for rho in matrices], 2))
    terms, most = [rho._rows() for rho in matrices], max(counts)
    kets = pure.join(
        [kets for kets, _ in terms], lambda xs: stacked([pad(x, (0, 0, 0, most - x.shape[-2])) for x in xs], 2)
    )
    return from_rows(kets, stacked([pad(weights, (0, most - weights.shape[-1])) for _, weights in terms], 1))


_torch.register_collator(Batched, stack)
