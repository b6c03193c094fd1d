"""Steps of a Lindblad equation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qlayers import _torch
from qlayers.functional.evolution import checked_operator, parent_of_a_map
from qlayers.ops.linalg.orthonormalize import orthonormal
from qlayers.planning import readers
from qlayers.planning.chain.bases import Dense
from qlayers.planning.chain.link import CARRIED
from qlayers.planning.chain.maps import LindbladStep, Transfer
from qlayers.planning.chain.pools import Scale
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.tensors import is_readable, real_dtype
from qlayers.states import DensityMatrix, State, keeping, links
from qlayers.states.arguments import as_state, readable
from qlayers.states.density_matrix import magnitude, state_of

_STEPS_BETWEEN_RESCALINGS, _CALLS_BETWEEN_RESCALINGS = 64, 8
_LARGEST_TRANSFER = 32  # dimension, at which the superoperator takes 4 MB


def check_steps(step_size: float, steps: int) -> None:
    if isinstance(step_size, bool) or not isinstance(step_size, (int, float, torch.SymFloat)):
        raise TypeError(f"step_size must be a number, got {type(step_size).__name__}; to learn it, scale the operators")
    if not 0 <= step_size < math.inf:
        raise ValueError(f"step_size must be finite and at least zero, got {step_size}; decay cannot be run backwards")
    checks.size("steps", steps)


@on_cpu_for_mps
def step_operators(hamiltonian: Tensor, jumps: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
    """The Kraus operators, no jump first, of a whole step and of half a step, each with at most one jump."""
    dtype = torch.promote_types(jumps.dtype, torch.complex64)
    wide = torch.complex128
    hamiltonian, jumps = hamiltonian.to(wide), jumps.to(wide)
    stacked = jumps.flatten(0, 1)
    rotation, decay = -0.5j * (hamiltonian + hamiltonian.mH), 0.5 * (stacked.mH @ stacked)
    # In a longer step than this, the identity below would vanish in rounding.
    longest = 1e-4 / torch.finfo(wide).eps / torch.linalg.matrix_norm((rotation - decay).detach()).clamp_min(1e-20)
    time = longest.clamp_max(step_size)
    identity = torch.eye(decay.shape[0], dtype=wide, device=decay.device)

    def complete(no_jump: Tensor, turn: Tensor, time: Tensor) -> Tensor:
        # Unlike exp(-decay · time / 2), the inverse leaves some amplitude to jump however long the step.
        midpoint = turn @ torch.linalg.inv_ex(identity + time / 2 * decay).inverse
        operators = orthonormal(torch.cat([no_jump, time.sqrt() * stacked @ midpoint]))
        return operators.unflatten(0, (jumps.shape[0] + 1, decay.shape[0])).to(dtype)

    half, quarter_turn = torch.linalg.matrix_exp(time / 2 * torch.stack([rotation - decay, rotation / 2])).unbind()
    return complete(half @ half, quarter_turn @ quarter_turn, time), complete(half, quarter_turn, time / 2)


def _at_trace(rho: DensityMatrix, trace: Tensor) -> DensityMatrix:
    """Undo the drift of the trace: the rounded operators err the same way in every step.

    A trace that is one but for rounding becomes one, so that many calls do not drift either. Where the trace is itself
    rounding, as in a difference of states, nothing is scaled.
    """
    factor = torch.where((trace - 1).abs() <= rounding_of(trace), 1, trace) / readers.trace(rho._chain).detach()
    near = (factor - 1).abs() <= 2 * _STEPS_BETWEEN_RESCALINGS * rounding_of(trace)
    factor = torch.where(near & (trace.abs() > magnitude(rho) / 100), factor, 1)
    return state_of(Scale(rho._chain, factor, rho._chain.kind, True), None)


@entry
def lindblad_step(state: State, hamiltonian: Tensor, jumps: Tensor, step_size: float, steps: int = 1) -> DensityMatrix:
    """Take steps of dρ/dt = −i[H, ρ] + Σ_j (J_j ρ J_j† − ½{J_j† J_j, ρ}).

    The scheme is a second-order quantum-jump method. For the step size τ and Γ = ½ Σ_j J_j† J_j, the operator for no
    jump is exp(−τ (iH + Γ)), and that for jump j at the midpoint is √τ J_j exp(−iHτ/2) (I + τΓ/2)⁻¹. Gram-Schmidt makes
    these a channel. The part that has jumped then passes through the same channel for the remaining time τ/2.

    So each step is completely positive and keeps the trace, at any step size. The error at a given time falls with the
    square of the step size, and with no jumps there is none.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        hamiltonian: Hermitian `[D, D]`; of any other matrix the Hermitian part is taken.
        jumps: `[J, D, D]`, with the square roots of their rates in them.
        step_size: the time that one step covers.
        steps: how many to take.

    Returns:
        A `DensityMatrix` `[..., D, D]`.

    Example:
        >>> decay = torch.tensor([[[0.0, 1.0], [0.0, 0.0]]])
        >>> rho = lindblad_step(torch.tensor([0.0, 1.0]), torch.zeros(2, 2), decay, step_size=0.02, steps=50)
        >>> rho.to_dense()[1, 1].real  # exp(-1)
        tensor(0.3679)
    """
    link = readable("state", state)[1]
    hamiltonian = checked_operator("hamiltonian", hamiltonian, "[D, D]", 2, link)
    jumps = checked_operator("jumps", jumps, "[J, D, D]", 3, link)
    check_steps(step_size, steps)
    sources = hamiltonian, jumps
    return take_steps(state, sources, step_size, lambda: step_operators(*sources, step_size), steps)


def _settings(sources: Sequence[Tensor], step_size: float) -> tuple[Any, ...]:
    """All but their values that the operators and their gradients depend on."""
    history = [(x.requires_grad, x.grad_fn, _torch.version(x)) for x in sources if is_readable(x)]
    return step_size, torch.is_grad_enabled(), *history


class Stepper:
    """The operators of a Lindblad step. A state hands them on, so that a loop makes them only once."""

    def __init__(self, sources: Sequence[Tensor], step_size: float, operators: tuple[Tensor, Tensor]) -> None:
        self.sources, self.settings, self.operators = sources, _settings(sources, step_size), operators
        self.values = [x.detach().clone() for x in sources if is_readable(x)]
        self.taken = 0  # steps
        self.transfer: Tensor | None = None

    def serves(self, sources: Sequence[Tensor], step_size: float) -> bool:
        """Fused optimisers write with no trace but the new values, so those are compared, where that is free."""
        pairs = zip(sources, self.sources, self.values, strict=False)
        same = [x is y and x.equal(old) for x, y, old in pairs]
        return self.settings == _settings(sources, step_size) and len(same) == len(sources) and all(same)

    def step(self, rho: DensityMatrix) -> DensityMatrix:
        """Once D² states have been stepped, stepping a basis costs no more, and gives the step as one real matrix."""
        link, self.taken = rho._chain, self.taken + 1
        small = link.num_kets is None and keeping.may_keep(link) and link.dim <= _LARGEST_TRANSFER
        if not (small and self.taken > 1 and self.taken * math.prod(link.batch) >= link.dim**2):
            return state_of(LindbladStep(link, *self.operators), None)
        if self.transfer is None:
            basis = torch.eye(link.dim**2, dtype=real_dtype(link.held), device=link.held.device)
            stepped = LindbladStep(Dense(basis.view(-1, link.dim, link.dim), "packed"), *self.operators)
            self.transfer = links.materialised(stepped, False).held.flatten(1)
        return DensityMatrix(links.materialised(Transfer(link, self.transfer), False, True))


def take_steps(
    state: State, sources: Sequence[Tensor], step_size: float, operators: Callable[[], Any], steps: int
) -> DensityMatrix:
    """`operators` gives the `step_operators`, which depend on the sources and the step size alone."""
    start = rho = state_of(parent_of_a_map(as_state("state", state), True), None)
    hands_on = not is_dynamo_compiling() and keeping.may_keep(start._chain)
    stepper = getattr(state, "_stepper", None) if hands_on else None
    continues = stepper is not None and stepper.serves(sources, step_size)
    if stepper is None or not continues:
        stepper = Stepper(sources, step_size, operators())
        checked_operator("jumps", stepper.operators[0], "[J, D, D]", 3, start._chain)
    trace, period = None, _STEPS_BETWEEN_RESCALINGS if steps > 1 else _CALLS_BETWEEN_RESCALINGS
    for step in range(1, steps + 1):
        rho = stepper.step(rho)
        # The few steps that a chain holds cannot drift far.
        if rho._chain.flags & CARRIED and (
            stepper.taken % period == 0 or (step == steps and (steps > 1 or not continues))
        ):
            trace = start.detach().trace() if trace is None else trace
            rho = _at_trace(rho, trace)
    if hands_on:
        rho._stepper = stepper
    return rho
