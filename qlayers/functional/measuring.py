"""Reading probabilities and expectation values."""

import torch
from torch import Tensor

from qlayers.ops.tensor.elementwise import elementwise
from qlayers.planning import readers
from qlayers.planning.chain.bases import Observables
from qlayers.planning.chain.link import POSITIVE, Link
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.states import DensityMatrix, Pure, State, links, pure
from qlayers.states.arguments import readable
from qlayers.states.density_matrix import read


def vectors_link(vectors: Pure) -> Link:
    checked = pure.as_vectors("vectors", vectors, "[G, D]", 2)
    link = links.kets_link(checked)
    if len(link.batch) != 1:
        paired = len(link.batch) == 2 and link.dim == 2 and not link.held.is_complex()
        cure = "call torch.view_as_complex on real pairs" if paired else "give one vector in each row"
        raise ValueError(f"vectors must have the shape [G, D], got {[*link.batch, link.dim]}; {cure}")
    return link


def checked_max_over(max_over: object, link: Link) -> Tensor:
    axes = checks.tensor("max_over", max_over).ndim
    if not 1 <= axes <= len(link.batch):
        raise ValueError(
            f"max_over must be a mask over the first of the state's batch axes {list(link.batch)}, got {axes} axes"
        )
    mask = checks.mask(max_over, link.batch[:axes], link.held, "max_over", expanded=False)
    assert mask is not None
    return mask


def measured(state: State, vectors: Link | None, max_over: Tensor | None, scaled: bool, log: bool) -> Tensor:
    """`measure` for the link of the vectors. `scaled` multiplies by D."""
    source, link = readable("state", state)
    if vectors is None:
        checks.fits_an_axis(link.dim)
    else:
        checks.compatible("vectors", vectors.held, "state", link.held)
        if vectors.dim != link.dim:
            raise ValueError(
                f"vectors must have the shape [G, {link.dim}] to measure a state of dimension {link.dim}, "
                f"got {[*vectors.batch, vectors.dim]}; give one vector in each row"
            )
    if not isinstance(log, bool):
        raise TypeError(f"log must be True or False, got {log!r}")
    over = None if max_over is None else checked_max_over(max_over, link)
    in_factors = log and vectors is not None and vectors.factor_dims and link.factor_dims
    if not (in_factors and link.kind >= POSITIVE and link.num_kets is not None):
        return read(readers.read, source, vectors, over, scaled, log)
    found = _log_of_sum(*read(readers.log_terms, source, vectors, scaled))
    return found if over is None else _largest_log(found, over)


def _log_of_sum(logs: Tensor, weights: Tensor) -> Tensor:
    """ln Σ_r w_r exp(logs_r). The terms are scaled by the largest that counts, so that none underflows."""
    logs = torch.where(weights.unsqueeze(-1) > 0, logs, -torch.inf)
    if logs.shape[-2] == 0:
        return logs.sum(-2) - torch.inf
    largest = logs.detach().amax(-2).clamp_min(torch.finfo(logs.dtype).min)
    return elementwise((weights.unsqueeze(-1) * (logs - largest.unsqueeze(-2)).exp()).sum(-2), "log") + largest


def _largest_log(logs: Tensor, over: Tensor) -> Tensor:
    masked = torch.where(over[(..., *[None] * (logs.ndim - over.ndim))], logs, -torch.inf)
    return masked.amax(over.ndim - 1) if masked.shape[over.ndim - 1] else masked.sum(over.ndim - 1) - torch.inf


@entry
def measure(state: State, vectors: Pure | None = None, *, max_over: Tensor | None = None, log: bool = False) -> Tensor:
    """Measure states along many vectors: p_g = ⟨v_g|ρ|v_g⟩ with v_g = unit(vectors[g]).

    For a ket that is |⟨v_g|unit(ψ)⟩|². The p_g sum to one only if the vectors are an orthonormal basis.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`. A bare tensor always means kets.
        vectors: complex or real `[G, D]`, or a `ProductState` of that shape, which measures products factor by factor.
            Without them, the standard basis is measured, which gives the diagonal of ρ.
        max_over: a mask over the state's first batch axes, such as `[B, L]` for states `[B, L, ...]`. The result is
            then the largest probability along the mask's last axis, among the positions where the mask is true.
        log: return ln p_g, which is −∞ at zero. For products and product vectors it is a sum over the factors, so it
            does not underflow however many there are.

    Returns:
        Real `[..., G]`; with `max_over`, that axis is gone.

    Example:
        >>> import torch
        >>> measure(torch.tensor([1, 1j]), torch.tensor([[1, 1j], [1, -1j], [1, 0]]))
        tensor([1.0000, 0.0000, 0.5000])
        >>> measure(torch.randn(4, 10, 8), torch.randn(5, 8), max_over=torch.ones(4, 10, dtype=torch.bool)).shape
        torch.Size([4, 5])
        >>> measure(torch.tensor([3.0, 4.0]))
        tensor([0.3600, 0.6400])
    """
    return measured(state, None if vectors is None else vectors_link(vectors), max_over, False, log)


@entry
def expectation(state: State, observables: Tensor | DensityMatrix) -> Tensor:
    """Take the expectation values tr(ρ A_g), which for the effects of a POVM are its probabilities.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        observables: Hermitian `[G, D, D]`; of any other matrix the Hermitian part is taken. A `DensityMatrix` of that
            shape, such as the `partial_trace` of measurement vectors, is read as its matrices.

    Returns:
        Real `[..., G]`.

    Example:
        >>> import torch
        >>> pauli = torch.tensor([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
        >>> expectation(torch.tensor([2, 1j]), pauli)
        tensor([0.0000, 0.8000, 0.6000])
    """
    source, link = readable("state", state)
    if isinstance(observables, DensityMatrix):
        operators: DensityMatrix | Link = observables
        theirs, shape = observables._intact()._chain, observables.shape
    else:
        shape = checks.numbers("observables", observables, "[G, D, D]", 3).shape
        operators = theirs = Observables(pure.widened(observables))
    checks.compatible("observables", theirs.held, "state", link.held)
    if len(shape) != 3 or shape[1] != link.dim or shape[2] != link.dim:
        raise ValueError(
            f"observables must have the shape [G, {link.dim}, {link.dim}] for a state of dimension {link.dim}, "
            f"got {list(shape)}"
        )
    return read(readers.expectation, source, operators, None, False, False)
