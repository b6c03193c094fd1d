"""Dropout for complex kets, which torch's own refuses."""

import numbers

import torch
from torch import Tensor, nn

from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.states import Pure, pure


class KetDropout(nn.Dropout):
    """In training, zero each component of kets `[..., D]` with probability p, and scale the others by 1 / (1 − p).

    The real and the imaginary part go together, so no phase changes. A composite state stays in its factors, and each
    of them loses components of its own. A ket that loses them all is padding.

    Args:
        p: the probability that a component is dropped.

    Example:
        >>> kets = KetDropout(0.5)(torch.full((1000,), 1 + 2j))
        >>> sorted(set(kets.tolist()), key=abs)
        [0j, (2+4j)]
    """

    def __init__(self, p: float = 0.5) -> None:
        if isinstance(p, bool) or not isinstance(p, numbers.Real):
            raise TypeError(f"p must be a number, got {type(p).__name__}")
        if not 0 <= p <= 1:
            raise ValueError(f"p must be a probability, from 0 to 1, got {p}")
        super().__init__(float(p))

    @entry
    def forward(self, kets: Pure) -> Pure:  # type: ignore[override]
        checked = (checks.kets if isinstance(kets, Tensor) else pure.as_vectors)("kets", kets, "[..., D]", 1)
        return pure.map_factors(checked, self._drop) if self.training and self.p > 0 else checked

    def _drop(self, kets: Tensor) -> Tensor:
        if not kets.is_complex():
            return nn.functional.dropout(kets, self.p)
        # On a CPU, uniform numbers come several times faster than torch's own Bernoulli draws.
        kept = torch.rand(kets.shape, dtype=kets.real.dtype, device=kets.device).add_(1 - self.p).floor_()
        return kets * (kept.clamp_max_(1).div_(1 - self.p) if self.p < 1 else kept)
