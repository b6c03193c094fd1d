"""Making kets: normalising, adding phases and superposing."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from qlayers.functional import sets
from qlayers.ops import formulas
from qlayers.ops.embedding.polar import POLAR
from qlayers.ops.kets.normalize import NORMALIZE
from qlayers.ops.kets.superpose import SUPERPOSE
from qlayers.ops.pool.pool_segments import POOL_SEGMENTS
from qlayers.planning import slots
from qlayers.planning.contraction import contract
from qlayers.planning.forms import coefficients
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.programs import planned, run
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import expand
from qlayers.states import Pure, pure
from qlayers.states.aliasing import collapsed
from qlayers.states.pure import as_complex

Weights = Tensor | Literal["norm"] | None


@entry
def unit(x: Pure) -> Tensor:
    """Scale kets to length one: x / ‖x‖, and zero at zero, where the gradient is zero too.

    Any length works that the dtype can hold; below its smallest normal number a ket counts as zero.

    Args:
        x: real or complex `[..., D]`, or a composite pure state.

    Returns:
        `[..., D]`, real if `x` is, in at least single precision.

    Example:
        >>> unit(torch.tensor([[3.0, 4.0], [0.0, 0.0]]))
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """
    checked = pure.as_pure("x", x)
    return run(NORMALIZE, checked, None)[0] if isinstance(checked, Tensor) else pure.unit_kets(checked)


def _amplitude_and_phase(amplitude: Tensor, phase: Tensor, shape: str, axes: int) -> tuple[Tensor, Tensor]:
    checks.numbers("amplitude", amplitude, shape, axes, real=True)
    checks.numbers("phase", phase, shape, 0, real=True)
    checks.compatible("phase", phase, "amplitude", amplitude)
    if amplitude.dtype != phase.dtype:  # autocast mixes them
        amplitude, phase = amplitude.float(), phase.float()
    if amplitude.ndim == phase.ndim and amplitude.shape == phase.shape:
        return amplitude, phase
    pairs = zip(reversed(phase.shape), reversed(amplitude.shape), strict=False)
    if any(first != 1 and second != 1 and first != second for first, second in pairs):
        raise ValueError(
            f"phase of shape {list(phase.shape)} does not broadcast with amplitude of shape {list(amplitude.shape)}; "
            "for one phase a token, add a last axis with phase.unsqueeze(-1)"
        )
    amplitude, phase = torch.broadcast_tensors(amplitude, phase)
    return amplitude, phase


@entry
def polar(amplitude: Tensor, phase: Tensor) -> Tensor:
    """Make kets amplitude · exp(i · phase). Unlike in `torch.polar`, amplitudes may be negative or zero.

    Args:
        amplitude: real `[..., D]`.
        phase: real, in radians; broadcasts.

    Returns:
        Complex `[..., D]`.

    Example:
        >>> polar(torch.tensor([2.0, -1.0]), torch.tensor([0.0, torch.pi / 3]))
        tensor([ 2.0000+0.0000j, -0.5000-0.8660j])
    """
    return run(POLAR, *_amplitude_and_phase(amplitude, phase, "[..., D]", 1), None)


def _expanded(state: Pure, weights: Weights, mask: Tensor | None) -> Tensor:
    """Composite tokens as kets. They keep their lengths, which may overflow, only for weights that read them."""
    state = pure.masked(state, checks.mask(mask, checks.widened(pure.batch_of(state), mask), pure.held(state)))
    return pure.written_out(state) if isinstance(weights, str) else pure.unit_kets(state)


def _shared_kets(amplitude: Tensor, phase: Tensor | None, mask: Tensor | None, tokens: Sequence[int]) -> Tensor | None:
    """The kets, once each, if several superpositions share them and their mask. Otherwise None."""
    amplitude, phase = collapsed(amplitude, 2), phase if phase is None else collapsed(phase, 2)
    own = amplitude.shape[:-1]
    if own == tokens or (phase is not None and phase.shape[:-1] != own) or checks.widened(own, mask) != own:
        return None
    if phase is None:
        return pure.widened(amplitude)
    return run(POLAR, amplitude, phase, mask if mask is None else mask.expand(own))


@entry
def superpose(
    amplitude: Pure,
    phase: Tensor | None = None,
    weights: Weights = None,
    mask: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
) -> Tensor:
    """Superpose tokens into one ket, unit(Σ_l w_l · unit(polar(a_l, θ_l))), in one pass.

    Args:
        amplitude: real `[..., L, D]`, or kets if there is no phase.
        phase: real, in radians; broadcasts.
        weights: real `[..., L]` or `[L]`, of any sign; "norm" for the masked softmax of the tokens' norms; None for
            equal weights. Tokens `[B, 1, L, D]` broadcast against weights `[B, T, L]`. That takes one matrix product,
            unless the mask varies along T too.
        mask: bool or integer `[..., L]` or `[L]`, nonzero where a token counts.
        offsets: `[B]`, where each set starts among flat tokens `[N, D]`, as in `mix`.

    Returns:
        Unit kets `[..., D]`; zero where there is nothing to add or the tokens cancel.

    Example:
        >>> superpose(torch.eye(2), weights=torch.tensor([3.0, -4.0])).real
        tensor([ 0.6000, -0.8000])
    """
    if sets.is_jagged(amplitude):
        flat = sets.unjagged(offsets, amplitude=amplitude, phase=phase, weights=weights, mask=mask)
        offsets, amplitude, phase, weights, mask = flat
    if not isinstance(amplitude, Tensor):
        amplitude = _expanded(pure.as_pure("amplitude", amplitude, "[..., L, D]", 2), weights, mask)
    elif phase is None:
        checks.kets("amplitude", amplitude, "[..., L, D]", 2)
    if phase is not None:
        amplitude, phase = _amplitude_and_phase(amplitude, phase, "[..., L, D]", 2)
    elif amplitude.is_complex():
        amplitude = as_complex(amplitude)
    tokens = checks.widened(checks.widened(amplitude.shape[:-1], weights), mask)
    checked, weighting = checks.weights(weights, tokens, amplitude, "given")
    mask = checks.mask(mask, tokens, amplitude, expanded=False)
    may_share = offsets is None and not (amplitude.is_contiguous() and amplitude.shape[:-1] == tokens)
    if may_share and checked is not None and (kets := _shared_kets(amplitude, phase, mask, tokens)) is not None:
        return superpose_shared(kets, checked, mask)
    if amplitude.shape[:-1] != tokens:
        amplitude, phase = expand(amplitude, tokens, 1), phase if phase is None else expand(phase, tokens, 1)
    mask = mask if mask is None or mask.shape == tokens else mask.expand(tokens)
    if offsets is None:
        return run(SUPERPOSE, amplitude, phase, checked, mask, weighting)
    offsets = sets.checked_offsets(offsets, "amplitude", tokens, amplitude)[0]
    kets = formulas.under_mask(amplitude, mask) if amplitude.is_complex() else run(POLAR, amplitude, phase, mask)
    return superpose_sets(kets, torch.arange(tokens[0], device=kets.device), checked, weighting, offsets)


def _superpose_sets(kets: Slot, picks: Slot, weights: Slot | None, weighting: str, offsets: Slot) -> Slot:
    """`superpose` for flat tokens that pick among complex kets `[R, D]`."""
    units, sizes = emit(NORMALIZE, kets, None)
    arguments = sizes if weighting == "norm" else sizes.detach(), picks, weights, offsets, weighting, False
    return emit(NORMALIZE, slots.linear_in_rows(units, lambda rows: emit(POOL_SEGMENTS, rows, *arguments)), None)[0]


def _superpose_shared(kets: Slot, weights: Slot, mask: Slot | None) -> Slot:
    """`superpose` as a matrix product, for kets that broadcast against their weights."""
    units, sizes = emit(NORMALIZE, kets, mask and slots.expand(mask, *kets.shape[:-1]))
    sums = contract("...l,...ld->...d", coefficients(sizes, weights, "given"), units.as_real())
    return slots.as_complex(emit(NORMALIZE, sums.view(kets.dtype, *sums.shape[:-1], kets.shape[-1]), None)[0])


superpose_sets, superpose_shared = planned(_superpose_sets, strict=True), planned(_superpose_shared, strict=True)
