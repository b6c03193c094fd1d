"""States that run through time: a linear recurrence, and a hidden quantum Markov model."""

import torch
from torch import Tensor

from qlayers.functional.evolution import parent_of_a_map
from qlayers.ops.formulas import unit
from qlayers.ops.sequence.channel_scan import repacked
from qlayers.ops.sequence.hmm_filter import HMM_FILTER
from qlayers.ops.sequence.ket_filter import KET_FILTER
from qlayers.ops.spectral.eigh import in_double
from qlayers.planning import readers
from qlayers.planning.chain.bases import Dense, Kets, Precise
from qlayers.planning.chain.link import MAPPED, POSITIVE, TRUE, Link
from qlayers.planning.chain.pools import Scale
from qlayers.planning.chain.recurrence import Recurrence, may_pay_to_pull_back
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.programs import run_in_any_precision
from qlayers.runtime.tensors import broadcast, certain, divide, expand, is_readable, real_dtype, trace_of
from qlayers.states import DensityMatrix, State, links, pure
from qlayers.states.aliasing import keep
from qlayers.states.arguments import as_density, as_state
from qlayers.states.density_matrix import in_double_precision, state_of
from qlayers.states.pure import as_complex

_LARGEST_POWER = 2.0**20  # of an operator's squared norm, up to which its powers may be taken


def _checked_kraus(kraus: Tensor, shape: str, axes: int, start: Link) -> Tensor:
    checks.numbers("kraus", kraus, shape, axes)
    checks.compatible("kraus", kraus, "start", start.held)
    if kraus.ndim != axes or kraus.shape[-1] != start.dim or kraus.shape[-2] != start.dim:
        raise ValueError(
            f"kraus must have the shape {shape} with D = {start.dim}, the dimension of start, got {list(kraus.shape)}"
        )
    return pure.widened(kraus)


def _checked_steps(
    name: str, steps: tuple[int, ...], start: Link, mask: Tensor | None
) -> tuple[tuple[int, ...], Tensor | None]:
    """The shape `[..., T]` to which the start, the steps and the mask broadcast, and the mask at that shape."""
    tokens = checks.widened((*broadcast(f"start and {name}", start.batch, tuple(steps[:-1])), steps[-1]), mask)
    if isinstance(mask, Tensor) and 1 < mask.ndim == len(steps) < len(tokens):  # the start has more axes
        mask = mask[(None,) * (len(tokens) - len(steps))]
    return tokens, checks.mask(mask, tokens, start.held)


def _has_bounded_powers(kraus: Tensor, length: int) -> bool:
    """Whether ‖K‖^(2T) is surely moderate. It looks only where that waits for no device and fixes no trace."""
    if not is_readable(kraus):
        return False
    operator = kraus.detach()[0]
    slack = torch.eye(len(operator), dtype=operator.dtype, device="cpu") * _LARGEST_POWER ** (1 / length)
    return not torch.linalg.cholesky_ex(slack - operator.mH @ operator).info


def _is_static(size: int) -> bool:
    if not torch.compiler.is_compiling():
        return type(size) is int
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def _steps_that_count(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The picks `counting` and `taken` of `Recurrence`."""
    length, order = mask.shape[-1], (~mask).to(torch.uint8).argsort(dim=-1, stable=True)
    sequences = torch.arange(mask.shape[:-1].numel(), device=mask.device).view(*mask.shape[:-1], 1)
    return torch.where(mask.gather(-1, order), order + sequences * length, -1), mask.cumsum(-1) + sequences * (
        length + 1
    )


def recurred(
    start: State, kraus: Tensor, inputs: State, mask: Tensor | None, share: Tensor | None = None
) -> DensityMatrix:
    """`recur`. A layer also gives the `share` of the inputs, and so promises that its operators shrink every state."""
    first, news = [parent_of_a_map(as_state(*x), False) for x in (("start", start), ("inputs", inputs))]
    if not news.batch:
        raise ValueError(f"inputs must be states over [..., T], got one of the shape {list(inputs.shape)}; add an axis")
    checks.compatible("inputs", news.held, "start", first.held)
    if news.dim != first.dim:
        raise ValueError(f"inputs must have the dimension {first.dim} of start and kraus, got {news.dim}")
    kraus = _checked_kraus(kraus, "[K, D, D]", 3, first)
    tokens, mask = _checked_steps("inputs", news.batch, first, mask)
    if first.flags & MAPPED:  # or each chunk of a stream would run all those before it again
        first = links.materialised(first, links.is_smaller_as_kets(first))
    if share is not None:
        news = Scale(news, share, POSITIVE, True)
    length = tokens[-1]
    bounded = (
        _is_static(length) and _is_static(first.dim) and may_pay_to_pull_back(length, first.dim) and kraus.shape[0] == 1
    )
    bounded = bounded and (share is not None or _has_bounded_powers(kraus, length))
    counting, taken = _steps_that_count(mask) if bounded and mask is not None else (None, None)
    return state_of(Recurrence(first, news, keep(kraus, None), keep(mask, None), counting, taken, bounded), None)


@entry
def recur(start: State, kraus: Tensor, inputs: State, mask: Tensor | None = None) -> DensityMatrix:
    """Give every h_t = Σ_k K_k h_{t−1} K_k† + ρ_t of a sequence. Nothing is run until the result is read.

    Reading the result takes time and memory linear in T. With a single operator, `measure` may instead move its vectors
    backwards through time, which is cheaper for short sequences of large states.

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
    return recurred(start, kraus, inputs, mask)


def _is_one_ket(start: Link) -> bool:
    return start.kind >= POSITIVE and start.num_kets is not None and certain(start.num_kets == 1)


def _first_ket(start: Link) -> Tensor:
    start = start.parent if isinstance(start, Precise) else start
    if isinstance(start, Kets) and start.factor_dims is None and start.gate is None:
        return in_double(start.held)
    kets, weights = readers.terms(in_double_precision(start), True)
    return (kets * (weights > 0).unsqueeze(-1)).squeeze(-2)


def _first_matrices(start: Link) -> Tensor:
    """Packed and of trace one, with no population that rounding has made negative."""
    if isinstance(start, Precise) and isinstance(start.parent, Dense) and start.kind == TRUE:
        return start.parent.own[0]  # a stream goes on exactly where it stopped
    if _is_one_ket(start):
        ket = unit(_first_ket(start))
        return repacked(ket.unsqueeze(-1) * ket.conj().unsqueeze(-2))
    packed = readers.matrices(in_double_precision(start), "packed")
    if start.num_kets is None and not links.is_precise(start):
        margin = torch.finfo(start.held.dtype).eps * (1 + start.dim**0.5)
        packed = packed + (margin * packed.diagonal(0, -2, -1)).diag_embed()
    return divide(packed, trace_of(packed)[..., None, None])


@entry
@on_cpu_for_mps
def observe(start: State, kraus: Tensor, outcomes: Tensor, mask: Tensor | None = None) -> tuple[Tensor, DensityMatrix]:
    """Follow a hidden quantum Markov model through sequences of outcomes, in time and memory linear in T.

    In the state h, the outcome a has the probability p = tr σ, where σ = Σ_k K_ak h K_ak†. The next state is σ / p.
    If each symbol has one operator and the start is pure, the state stays a single ket.

    An outcome is impossible if p is zero, or if its terms cancel to within rounding, about 1e-12 Σ_k ‖K_ak‖². It leaves
    the zero state, so it and all later outcomes give −∞ and send no gradient.

    The state is carried and returned in double precision, so scoring a stream in chunks equals scoring it whole. That
    precision resolves the state's eigenvalues down to about 1e-14, or 1e-7 for a start of float32 matrices. A smaller
    one may count as that much, so later outcomes that depend on it are scored as too likely.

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
    first = as_density("start", start)._chain
    kraus = _checked_kraus(kraus, "[A, K, D, D]", 4, first)
    if kraus.shape[0] == 0:
        raise ValueError(f"kraus must have operators for at least one symbol, got {list(kraus.shape)}")
    dtype = checks.tensor("outcomes", outcomes).dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        raise TypeError(f"outcomes must be integers that number the symbols, got {dtype}; call .long() on them")
    if outcomes.ndim == 0:
        raise ValueError("outcomes must have the shape [..., T], got []; add the missing axis")
    checks.same_device("outcomes", outcomes, "start", first.held)
    tokens, mask = _checked_steps("outcomes", outcomes.shape, first, mask)
    outcomes = outcomes.long().expand(tokens)
    message = "outcomes must be at least 0 and below the number of symbols, len(kraus); mask any padding"
    checks.forbid_outside(outcomes, mask, kraus.shape[0], message)
    kraus = kraus if first.is_real else as_complex(kraus)
    if kraus.shape[1] == 1 and _is_one_ket(first):
        ket = expand(_first_ket(first), tokens[:-1], 1)
        found, last = run_in_any_precision(
            KET_FILTER, kraus.squeeze(1), as_complex(ket) if kraus.is_complex() else ket, outcomes, mask
        )
        link: Link = Kets(last, None, 1)
    else:
        matrices = expand(_first_matrices(first), tokens[:-1], 2)
        found, last = run_in_any_precision(HMM_FILTER, kraus, matrices, outcomes, mask)
        link = Dense(last, "packed" if kraus.is_complex() else "hermitian", TRUE)
    return found, DensityMatrix(link if real_dtype(last) == found.dtype else Precise(link, found.detach().new_empty(0)))
