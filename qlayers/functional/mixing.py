"""Mixing states into density matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers import _torch
from qlayers.functional.kets import Weights
from qlayers.ops import formulas
from qlayers.runtime import checks
from qlayers.runtime.tensors import broadcast, divide, expand, known
from qlayers.states import Dense, DensityMatrix, Pooled, Pure, State, WeightedKets, pure, windows
from qlayers.states.batched import Batched, keep
from qlayers.states.density import as_density, check_pair
from qlayers.states.weighted import from_rows

Window = int | Sequence[int] | None

_NEGATIVE = "weights of a mixture must not be negative; for scores or log-weights pass weights.softmax(-1)"


def checked_window(window: int | Sequence[int]) -> int | tuple[int, ...]:
    several = isinstance(window, (tuple, list, range))
    given: tuple[Any, ...] = tuple(window) if isinstance(window, (tuple, list, range)) else (window,)
    lengths = tuple([checks.integer("each window", length) for length in given])
    if not lengths or min(lengths) < 1:
        raise ValueError(f"window must hold at least one token, got {window!r}; None mixes the whole sequence")
    return lengths if several else lengths[0]


def mix(states: State, weights: Weights = None, mask: Tensor | None = None, window: Window = None) -> DensityMatrix:
    """Mix tokens into ρ = Σ_l w_l ψ_l ψ_l†, with unit ψ_l, scaled to trace one. Nothing is computed until ρ is used.

    Args:
        states: pure states `[..., L, D]`; zero kets are padding and carry no weight. A `DensityMatrix`
            `[..., L, D, D]` gives Σ_l w_l ρ_l, scaled to trace one.
        weights: `[..., L]` or `[L]`, not negative; "norm" for the masked softmax of the tokens' norms; None for equal
            weights.
        mask: bool or integer `[..., L]` or `[L]`, nonzero where a token counts.
        window: n for one mixture at each position t, of the tokens t to t + n - 1 (fewer at the end), or W such
            lengths. The softmax and the trace are taken inside each window. Measuring reads each token once.

    Returns:
        A `DensityMatrix` `[..., D, D]`, with a window `[..., L, D, D]`, with W windows `[..., L, W, D, D]`; zero where
        there is nothing to mix.

    Example:
        >>> mix(torch.eye(2), torch.tensor([3.0, 1.0])).to_dense().real
        tensor([[0.7500, 0.0000],
                [0.0000, 0.2500]])
        >>> mix(torch.randn(4, 10, 8), "norm", window=(1, 2, 3)).shape
        torch.Size([4, 10, 3, 8, 8])
    """
    source = states._intact() if isinstance(states, DensityMatrix) else pure.as_pure("states", states, "[..., L, D]", 2)
    held, tokens = pure.held(source), source.shape[:-1] if isinstance(source, Tensor) else source.batch_shape
    if not tokens:
        raise ValueError(
            f"states must have the shape [..., L, D, D], got {list(states.shape)}; join several with stack"
        )
    mask = checks.mask(mask, tokens, held)
    checked, weighting = checks.weights(weights, tokens, held, "trace")
    if checked is not None:
        checks.forbid_negative(checked, mask, _NEGATIVE)
    if isinstance(source, DensityMatrix):
        if weighting == "norm":
            raise ValueError("weights='norm' reads the lengths of kets, which a DensityMatrix lacks; pass a tensor")
        return _mix_matrices(keep(source), checked, keep(mask), window)
    if window is None:
        return WeightedKets(keep(source), keep(checked), keep(mask), weighting)
    return _mix_windows(keep(source), checked, keep(mask), weighting, checked_window(window))


def _mix_windows(
    kets: Pure, weights: Tensor | None, mask: Tensor | None, weighting: str, window: int | tuple[int, ...]
) -> DensityMatrix:
    sizes = windows.cut(pure.token_sizes(kets, mask, weighting), window)
    shares = formulas.coefficients(sizes, None if weights is None else windows.cut(weights, window), weighting)
    each = pure.map_factors(kets, lambda factor: factor.unsqueeze(-2))
    return Pooled(WeightedKets(each, None, None if mask is None else mask.unsqueeze(-1)), shares)


def _mix_matrices(states: DensityMatrix, weights: Tensor | None, mask: Tensor | None, window: Window) -> DensityMatrix:
    states = states._unpooled()
    if mask is not None:
        states = states._cleared(mask)
    traces = states.trace()
    weights = torch.ones_like(traces) if weights is None else weights if mask is None else torch.where(mask, weights, 0)
    if window is not None:
        window = checked_window(window)
        total = windows.cut(weights * traces, window).sum(-1, True)
        return Pooled(states, divide(windows.cut(weights, window), total))
    weights = divide(weights, (weights * traces).sum(-1, True))
    if states.num_kets is None:
        return Dense(torch.einsum("...l,...lij->...ij", weights.to(states.dtype), states._matrices()))
    kets, inner = states._rows()
    kets = pure.map_factors(kets, lambda factor: factor.expand(*inner.shape, -1).flatten(-3, -2))
    return from_rows(kets, (weights.unsqueeze(-1) * inner).flatten(-2))


def _stack_pure(states: list[Pure], stacked: Callable[[list[Tensor]], Tensor]) -> Pure:
    """Products that must be written out come at length one, since their own length may overflow."""
    alike = len({None if isinstance(state, Tensor) else (type(state), state.dims) for state in states}) == 1
    return pure.join(
        states if alike else [x if isinstance(x, Tensor) else pure.unit_factors(x) for x in states], stacked
    )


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
