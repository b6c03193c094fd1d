"""Learned recurrences: a state that is carried through time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qlayers.functional import expectation, observe
from qlayers.functional.recurrence import recurred
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import (
    Device,
    damped,
    from_pairs,
    isometry,
    offset_of,
    pairs,
    start_gaussian,
    start_offset,
    to_pairs,
)
from qlayers.planning.operations import einsum
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast
from qlayers.states import DensityMatrix, State
from qlayers.states.arguments import as_density
from qlayers.states.base import in_precision_of


def _positive(name: str, value: int) -> int:
    if (count := checks.integer(name, value)) < 1:
        raise ValueError(f"{name} must be at least one, got {count}")
    return count


class _Recurrent(Learned):
    """A learned first ket, and operators `[..., D, D]` whose K†K sum to the identity."""

    def __init__(self, counts: tuple[int, ...], dim: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.dim = checks.size("dim", dim)
        self.offset = pairs(*counts, self.dim, self.dim, device=device, dtype=dtype)
        self.start_weight = pairs(self.dim, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        """Start at a random ket, and at random operators that are near multiples of the identity."""
        start_offset(self.offset, math.prod(self.offset.shape[:-2]))
        start_gaussian(self.start_weight, self.dim)

    @property
    def kraus(self) -> Tensor:
        """The complex Kraus operators, whose K†K sum to the identity."""
        return self._for_caller(self._kraus())

    def _kraus(self) -> Tensor:
        return self._once("kraus", lambda: isometry(self.offset))

    @property
    def start(self) -> Tensor:
        """The complex ket `[D]` at which a sequence starts. Its length does not matter."""
        return self._for_caller(self._once("start", lambda: from_pairs(damped(self, self.start_weight, 2))))


class DensityRNN(_Recurrent):
    """Carry a state through time: h_t = λ Σ_k K_k h_{t−1} K_k† + (1 − λ) ρ_t. See `functional.recur`.

    The channel keeps the trace and 0 < λ < 1 under any optimiser, so true states give true states at any length.

    Args:
        dim: D. The first state is the learned ket `.start_weight`, `[D, 2]`.
        num_kraus: K; with one, the channel is a unitary. The parameter `.offset` is `[K, D, D, 2]`.
        memory: where λ starts. It is the sigmoid of the parameter `.memory_weight`, `[1]`.

    Example:
        >>> states = DensityRNN(8)(torch.randn(4, 10, 8))
        >>> states.shape, round(states[0, -1].trace().item(), 4)
        (torch.Size([4, 10, 8, 8]), 1.0)
    """

    def __init__(
        self,
        dim: int,
        num_kraus: int = 1,
        memory: float = 0.5,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((_positive("num_kraus", num_kraus),), dim, device, dtype)
        if not 0 < memory < 1:
            raise ValueError(f"memory must lie between zero and one, both excluded, got {memory}")
        self.num_kraus, self.first_memory = self.offset.shape[0], float(memory)
        self.memory_weight = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start at a random ket, a random channel near the identity, and the given memory."""
        super().reset_parameters()
        nn.init.constant_(self.memory_weight, math.log(self.first_memory / (1 - self.first_memory)))

    @property
    def memory(self) -> Tensor:
        """λ, the share of the last state in the next."""
        return in_precision_of(self.memory_weight, self.memory_weight)[0].sigmoid()

    def _terms(self) -> tuple[Tensor, Tensor]:
        """√λ K, which through a logarithm keeps a finite gradient as λ vanishes, and 1 − λ."""
        logit = in_precision_of(self.memory_weight, self.memory_weight)[0]
        return self.kraus * (nn.functional.logsigmoid(logit) / 2).exp(), (-logit).sigmoid()

    @entry
    def forward(self, inputs: State, mask: Tensor | None = None, start: State | None = None) -> DensityMatrix:
        """Every h_t, `[..., T, D, D]`, for states over `[..., T]`. To go on, pass the last of them as `start`."""
        fading, share = self._once("terms", self._terms)
        return recurred(self.start if start is None else start, fading, inputs, mask, share.clone())

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.num_kraus}, memory={self.first_memory}"


class HiddenMarkov(_Recurrent):
    """A hidden quantum Markov model of sequences of symbols. See `functional.observe`.

    Σ_ak K_ak† K_ak = I under any optimiser, so the probabilities of the next symbol always sum to one.

    Args:
        num_symbols: A.
        dim: D. The first state is the learned ket `.start_weight`, `[D, 2]`.
        num_kraus: K, the operators of each symbol. The parameter `.offset` is `[A, K, D, D, 2]`.

    Example:
        >>> model = HiddenMarkov(27, 8, num_kraus=2)
        >>> symbols = model.sample((4, 10), generator=torch.Generator().manual_seed(0))
        >>> model(symbols).shape
        torch.Size([4, 10])
        >>> model.predict(model.observe(symbols)[1]).sum(-1).detach().round(decimals=4)
        tensor([1., 1., 1., 1.])
    """

    def __init__(
        self, num_symbols: int, dim: int, num_kraus: int = 1, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__((_positive("num_symbols", num_symbols), _positive("num_kraus", num_kraus)), dim, device, dtype)
        self.num_symbols, self.num_kraus = self.offset.shape[:2]
        self.reset_parameters()

    @classmethod
    def from_kraus(cls, kraus: Tensor) -> HiddenMarkov:
        """Start at a copy of operators `[A, K, D, D]` with Σ_ak K_ak† K_ak = I. The first ket gets its usual start.

        Example:
            >>> HiddenMarkov.from_kraus(torch.eye(2).diag_embed()[:, None]).predict(torch.tensor([0.6, 0.8])).detach()
            tensor([0.3600, 0.6400])
        """
        if checks.numbers("kraus", kraus, "[A, K, D, D]", 4).ndim != 4 or kraus.shape[2] != kraus.shape[3]:
            raise ValueError(f"kraus must have the shape [A, K, D, D], got {list(kraus.shape)}")
        layer = cls(kraus.shape[0], kraus.shape[2], kraus.shape[1], device="meta")
        offset = offset_of(kraus.flatten(0, 2), "kraus must satisfy Σ K†K = I; for other operators use observe")
        layer.offset = to_pairs(offset.reshape(kraus.shape))
        layer.start_weight = pairs(layer.dim, device=kraus.device, dtype=layer.offset.dtype)
        start_gaussian(layer.start_weight, layer.dim)
        return layer

    @entry
    def forward(self, outcomes: Tensor, mask: Tensor | None = None, start: State | None = None) -> Tensor:
        """The log-probability of each of the symbols `[..., T]` given those before it; zero under a false mask."""
        return self.observe(outcomes, mask, start)[0]

    def observe(
        self, outcomes: Tensor, mask: Tensor | None = None, start: State | None = None
    ) -> tuple[Tensor, DensityMatrix]:
        """The same, and the last state, from which `forward`, `predict` or `sample` can go on."""
        found, last = observe(self._checked("start", start), self._kraus(), outcomes, mask)
        return found.to(self.offset.dtype), last

    def _effects(self, kraus: Tensor) -> Tensor:
        stacked = kraus.flatten(1, 2)
        return self._once("effects", lambda: einsum("aki*,akj->aij", stacked, stacked))

    def _checked(self, name: str, state: State | None) -> State:
        if state is None:
            return self.start
        if (dim := as_density(name, state)._dim) != self.dim:
            raise ValueError(f"{name} must have the dimension {self.dim} of the model, got {dim}")
        return state

    def predict(self, state: State | None = None) -> Tensor:
        """The probabilities `[..., A]` of the symbol that follows a state of trace one, or of the first symbol."""
        return expectation(self._checked("state", state), self._effects(self._kraus())).to(self.offset.dtype)

    @torch.no_grad()
    def sample(
        self, shape: Sequence[int] | int, start: State | None = None, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw sequences of symbols of the shape `[..., T]`, whose batch axes broadcast against those of `start`."""
        sizes = [checks.size("shape", size) for size in (shape if isinstance(shape, Sequence) else [shape])]
        if not sizes:
            raise ValueError("shape must end in the length of a sequence, [..., T], got []")
        state, kraus = as_density("start", self._checked("start", start)), self.kraus
        batch, effects = broadcast("shape and start", sizes[:-1], state.batch_shape), self._effects(kraus)
        found = torch.empty((*batch, sizes[-1]), dtype=torch.int64, device=kraus.device)
        state = observe(state, kraus, found[..., :0])[1]
        checks.forbid(~(state.trace() > 0), "start must have a positive trace; an impossible outcome leaves none")
        for time in range(sizes[-1]):
            chances = expectation(state, effects)
            # The first of exponential clocks to ring. Unlike `multinomial`, this waits for no device.
            clocks = torch.empty_like(chances).exponential_(generator=generator)
            found[..., time] = (chances / clocks.clamp_min(torch.finfo(clocks.dtype).tiny)).argmax(-1)
            state = observe(state, kraus, found[..., time : time + 1])[1]
        return found

    def extra_repr(self) -> str:
        return f"{self.num_symbols}, {self.dim}, {self.num_kraus}"
