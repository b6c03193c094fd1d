"""States that run through time: a linear recurrence, and a hidden quantum Markov model."""

import torch
from torch import Tensor

from qlayers.ops.operands import in_double
from qlayers.ops.sequence.channel_scan import repacked, run_steps
from qlayers.ops.sequence.hmm_filter import HMM_FILTER
from qlayers.ops.sequence.ket_filter import KET_FILTER
from qlayers.runtime import checks
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast, divide, expand, parts, trace_of
from qlayers.states import DensityMatrix, State
from qlayers.states.density import as_density
from qlayers.states.packed import Packed
from qlayers.states.pure import as_complex, written_out
from qlayers.states.recurred import recurred


def _checked_kraus(kraus: Tensor, shape: str, axes: int, start: DensityMatrix) -> Tensor:
    checks.numbers("kraus", kraus, shape, axes)
    checks.compatible("kraus", kraus, "start", start._held)
    if kraus.ndim != axes or kraus.shape[-1] != start._dim or kraus.shape[-2] != start._dim:
        raise ValueError(
            f"kraus must have the shape {shape} with D = {start._dim}, the dimension of start, got {list(kraus.shape)}"
        )
    return as_complex(kraus)


def _checked_steps(
    name: str, steps: tuple[int, ...], start: DensityMatrix, mask: Tensor | None
) -> tuple[tuple[int, ...], Tensor | None]:
    """The shape `[..., T]` to which the start, the steps and the mask broadcast, and the mask at that shape."""
    tokens = checks.widened((*broadcast(f"start and {name}", start.batch_shape, tuple(steps[:-1])), steps[-1]), mask)
    if isinstance(mask, Tensor) and 1 < mask.ndim == len(steps) < len(tokens):  # the start has more axes
        mask = mask[(None,) * (len(tokens) - len(steps))]
    return tokens, checks.mask(mask, tokens, start._held)


def checked_recurrence(
    start: State, kraus: Tensor, inputs: State, mask: Tensor | None
) -> tuple[DensityMatrix, Tensor, DensityMatrix, Tensor | None]:
    """The arguments of `recur`, with the inputs cleared under the mask."""
    first, news = as_density("start", start), as_density("inputs", inputs)
    if not news.batch_shape:
        raise ValueError(f"inputs must be states over [..., T], got one of the shape {list(inputs.shape)}; add an axis")
    checks.compatible("inputs", news._held, "start", first._held)
    if news._dim != first._dim:
        raise ValueError(f"inputs must have the dimension {first._dim} of start and kraus, got {news._dim}")
    kraus = _checked_kraus(kraus, "[K, D, D]", 3, first)
    tokens, mask = _checked_steps("inputs", news.batch_shape, first, mask)
    if mask is not None:
        if tuple(news.batch_shape) != tokens:
            news = news._unpooled()._map_batch(lambda x, own: expand(x, tokens, own))
        news = news._cleared(mask)
    return first, kraus, news, mask


@entry
def recur(start: State, kraus: Tensor, inputs: State, mask: Tensor | None = None) -> DensityMatrix:
    """Give every h_t = Σ_k K_k h_{t−1} K_k† + ρ_t of a sequence. Nothing is run until the result is read.

    A reader has the states scanned, in time and memory linear in T. With one operator, `measure` instead pulls its
    vectors back through time where that costs less, as for short sequences of large states.

    Args:
        start: h_0, a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`. Its batch axes broadcast.
        kraus: `[K, D, D]`. They are used as they are, and need not keep the trace.
        inputs: the ρ_t, pure states `[..., T, D]` or a `DensityMatrix` `[..., T, D, D]`.
        mask: bool or integer `[..., T]` or `[T]`, nonzero where a step counts. Any other step leaves h as it is.

    Returns:
        h_1 to h_T, a `DensityMatrix` `[..., T, D, D]`.

    Example:
        >>> from qlayers.functional import measure
        >>> flip, up = torch.tensor([[[0.0, 1.0], [1.0, 0.0]]]), torch.tensor([1.0, 0.0])
        >>> news = 0.5 * DensityMatrix.from_state(up.expand(3, 2))
        >>> measure(recur(up, 0.5**0.5 * flip, news), torch.eye(2))
        tensor([[0.5000, 0.5000],
                [0.7500, 0.2500],
                [0.6250, 0.3750]])
    """
    return recurred(*checked_recurrence(start, kraus, inputs, mask))


def _widened(start: DensityMatrix) -> Tensor:
    """The start in double precision, packed and of trace one, with no population that rounding has made negative."""
    wide = torch.float32 if start._held.device.type == "mps" else torch.float64
    if start.num_kets is None:
        given = start._packed()
        packed, margin = given.to(wide), torch.finfo(given.dtype).eps * (1 + start._dim**0.5)
        packed = packed + (margin * packed.diagonal(0, -2, -1)).diag_embed()
    else:
        rows, weights = start._rows()
        x, y = parts(as_complex(written_out(rows))).to(wide).unbind(-1)
        shares = weights.unsqueeze(-1)
        packed = ((x + y) * shares).mT @ x + ((y - x) * shares).mT @ y
    return divide(packed, trace_of(packed)[..., None, None])


@entry
def observe(start: State, kraus: Tensor, outcomes: Tensor, mask: Tensor | None = None) -> tuple[Tensor, DensityMatrix]:
    """Follow a hidden quantum Markov model through sequences of outcomes, in time and memory linear in T.

    The outcome a has the probability p = tr σ, where σ = Σ_k K_ak h K_ak†, and leaves the state h = σ / p. One with
    p = 0 is impossible. It leaves the zero state, so it and all later ones give −∞, and they send no gradient. So is
    one whose terms cancel to within the rounding of its operators, about 1e-12 Σ_k ‖K_ak‖², as rotated projectors do.

    The state is carried in double precision and kept positive. A population off the axes of the basis is held down to
    about 1e-14, and a smaller one counts as that much, so evidence that later turns to it is found too likely. A dense
    float32 start, such as the state that this returns, holds one only down to about 1e-7, so an outcome that it rules
    out may give about −15 rather than −∞. Start from kets, and pass a sequence whole, where that matters.

    Args:
        start: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`, which is scaled to trace one. Its batch axes
            broadcast.
        kraus: `[A, K, D, D]`, for A symbols. They are used as they are, so the symbols' probabilities sum to one only
            if Σ_ak K_ak† K_ak is the identity.
        outcomes: integer `[..., T]`, from 0 to A − 1.
        mask: bool or integer `[..., T]` or `[T]`, nonzero where a step counts. Any other step gives zero and changes
            nothing, whatever its outcome.

    Returns:
        Each outcome's log-probability given those before it, `[..., T]`, and the last state, a `DensityMatrix`
        `[..., D, D]` of trace one.

    Example:
        >>> projectors = torch.eye(2).diag_embed()[:, None]
        >>> found, last = observe(torch.tensor([0.6, 0.8]), projectors, torch.tensor([[1, 1], [0, 1]]))
        >>> found.exp()
        tensor([[0.6400, 1.0000],
                [0.3600, 0.0000]])
        >>> last.trace()
        tensor([1., 0.])
    """
    first, given = as_density("start", start), kraus
    kraus = _checked_kraus(kraus, "[A, K, D, D]", 4, first)
    if kraus.shape[0] == 0:
        raise ValueError(f"kraus must have operators for at least one symbol, got {list(kraus.shape)}")
    dtype = checks.tensor("outcomes", outcomes).dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        raise TypeError(f"outcomes must be integers that number the symbols, got {dtype}; call .long() on them")
    if outcomes.ndim == 0:
        raise ValueError("outcomes must have the shape [..., T], got []; add the missing axis")
    checks.same_device("outcomes", outcomes, "start", first._held)
    tokens, mask = _checked_steps("outcomes", outcomes.shape, first, mask)
    outcomes = outcomes.long().expand(tokens)
    message = "outcomes must be at least 0 and below the number of symbols, len(kraus); mask any padding"
    checks.forbid_outside(outcomes, mask, kraus.shape[0], message)
    if isinstance(start, Tensor) and not (start.is_complex() or given.is_complex()):
        kraus = given.to(kraus.real.dtype)
    if isinstance(start, Tensor) and kraus.shape[1] == 1 and not kraus.is_mps:
        ket = expand(start.to(in_double(kraus.dtype)), tokens[:-1], 1)
        found, last = run_in_any_precision(KET_FILTER, kraus[:, 0], ket, outcomes, mask)
        return found, Packed(repacked(last.unsqueeze(-1) * last.conj().unsqueeze(-2)).to(found.dtype))
    found, last = run_steps(HMM_FILTER, kraus, expand(_widened(first), tokens[:-1], 2), outcomes, mask)
    return found, Packed(last.to(found.dtype))
