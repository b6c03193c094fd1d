"""Word embeddings whose phases say where in the sentence a word stands."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from qlayers.layers.embedding import Vectors, _ComplexTable, checked_ids
from qlayers.layers.parameters import Device, shortest_row
from qlayers.layers.read_only import value_of
from qlayers.ops.embedding.embedding import EMBEDDING, embedding
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.programs import run


class ComplexOrderEmbedding(_ComplexTable):
    """Look ids `[..., L]` up as kets `[..., L, D]`: amplitude[id] · exp(i (frequency[id] · position + phase[id])).

    From Wang et al., "Encoding word order in complex embeddings", ICLR 2020. A late position is as accurate as an early
    one. Frequencies start at 10000^(−d / D), the same for every word, as in sinusoidal position encodings.

    Args:
        num_embeddings: V, the number of rows in the parameters `.amplitude`, `.phase` and `.frequency`, all `[V, D]`.
        embedding_dim: D.
        padding_idx: an id that always gives the zero ket, which carries no weight, and gets no gradient.
        sparse: give the three tables sparse gradients, as for `ComplexEmbedding`.

    Example:
        >>> layer = ComplexOrderEmbedding(100, 8, padding_idx=0)
        >>> kets = layer(torch.tensor([[5, 7, 5, 0]]))
        >>> kets.shape, torch.equal(kets[0, 2], layer(torch.tensor(5), torch.tensor(2)))
        (torch.Size([1, 4, 8]), True)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse, device=device, dtype=dtype)
        self.frequency = nn.Parameter(torch.empty_like(self.amplitude))
        self._reset_frequency()

    def reset_parameters(self) -> None:
        """Start amplitudes and phases as `ComplexEmbedding` does, and frequencies at 10000^(−d / D)."""
        super().reset_parameters()
        if hasattr(self, "frequency"):  # the base class resets its two tables before there is a third
            self._reset_frequency()

    @torch.no_grad()
    def _reset_frequency(self) -> None:
        # Counted on a tensor like the table, so that a sharded one works too.
        precision = torch.promote_types(self.frequency.dtype, torch.float32)
        counts = torch.ones_like(self.frequency, dtype=precision).cumsum(1)
        self.frequency.copy_(counts.sub_(1).mul_(-math.log(10000) / max(self.embedding_dim, 1)).exp_())

    @classmethod
    def from_pretrained(
        cls, vectors: Vectors, freeze: bool = True, padding_idx: int | None = None, **options: Any
    ) -> "ComplexOrderEmbedding":
        """As for `ComplexEmbedding`. The frequencies get their usual start, and are learned."""
        layer = super().from_pretrained(vectors, freeze, padding_idx, **options)
        layer.frequency = nn.Parameter(torch.empty_like(layer.phase))
        layer._reset_frequency()
        return layer

    @entry
    def forward(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """`positions` broadcast to the shape of the ids, and by default count from zero along their last axis.

        Integers take the fused kernel. Real positions, such as times, take plain torch and can be learned.
        """
        held = self._tables()
        ids = checked_ids(ids, held[0])
        checks.forbid_outside(ids, None, held[0].shape[0])
        positions = _checked_positions(positions, ids)
        (amplitude, phase, frequency), ids, mask, padding = self._operands(held, ids, None)
        arguments = amplitude, phase, frequency, ids, positions, mask, padding, shortest_row(self, amplitude)
        return embedding(*arguments) if positions.is_floating_point() else run(EMBEDDING, *arguments)

    def _tables(self) -> list[Tensor]:
        amplitude, phase = super()._tables()
        frequency = value_of(self.frequency)
        if frequency.shape != amplitude.shape or frequency.dtype != amplitude.dtype:
            raise ValueError(
                f"frequency ({list(frequency.shape)}, {frequency.dtype}) must have the shape and dtype of amplitude "
                f"({list(amplitude.shape)}, {amplitude.dtype}); replace the tables together"
            )
        checks.same_device("frequency", frequency, "amplitude", amplitude)
        return [amplitude, phase, frequency]


def _checked_positions(positions: Tensor | None, ids: Tensor) -> Tensor:
    if positions is None:
        if ids.ndim == 0:
            raise ValueError("ids must have the shape [..., L], got a scalar; add the missing axis, or pass positions")
        return torch.arange(ids.shape[-1], device=ids.device).expand(ids.shape)
    if checks.tensor("positions", positions).is_complex() or positions.dtype is torch.bool:
        raise TypeError(f"positions must be integers or real numbers, got {positions.dtype}; they are not a mask")
    checks.same_device("positions", positions, "ids", ids)
    pairs = zip(reversed(positions.shape), reversed(ids.shape), strict=False)
    if positions.ndim > ids.ndim or any([given != 1 and given != wanted for given, wanted in pairs]):
        raise ValueError(
            f"positions must broadcast to the shape {list(ids.shape)} of the ids, got {list(positions.shape)}"
        )
    return (positions if positions.is_floating_point() else positions.long()).expand(ids.shape)
