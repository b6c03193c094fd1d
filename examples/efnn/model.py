"""EFNN (Gkoumas, Li, Yu and Song, IJCAI 2021), reconstructed from a summary by its authors.

This file needs only torch and qlayers, so it can be copied into another project:

    >>> net = EFNN([300, 35, 74], kernel=3, num_classes=2)
    >>> text, vision, audio = torch.randn(4, 20, 300), torch.randn(4, 20, 35), torch.randn(4, 20, 74)
    >>> net([text, vision, audio], mask=torch.ones(4, 20, dtype=torch.bool)).shape
    torch.Size([4, 2])
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

import qlayers as ql
import qlayers.functional as F

DIM, MEASUREMENTS, HIDDEN = 10, 30, 32


def convolution(features: int, kernel: int, dim: int = DIM) -> nn.Module:
    """A convolution that starts nearly constant, so that a modality affects the others only as it learns."""
    layer = nn.Conv1d(features, 2 * dim, kernel, padding="same")
    layer.weight.data *= 0.1
    layer.bias = nn.Parameter(torch.cat([torch.ones(dim), torch.zeros(dim)]))
    return layer


def classifier(width: int = MEASUREMENTS, num_classes: int = 2) -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, num_classes))


class Encoder(nn.Module):
    """Features `[B, L, F]` → kets `[B, L, D]`: a CNN whose ReLU gives the amplitudes, with phases beside them."""

    def __init__(self, features: int, kernel: int, dim: int) -> None:
        super().__init__()
        self.convolution = convolution(features, kernel, dim)

    def forward(self, features: Tensor) -> Tensor:
        amplitude, phase = self.convolution(features.mT).mT.chunk(2, -1)
        return F.polar(amplitude.relu(), phase)


class EFNN(nn.Module):
    """Ψ_xy = unit(W_xy ⊙ x⊗y) for each pair of modalities; p_k = |⟨v_k|Ψ_xy⟩|², at its largest over pairs and time.

    Args:
        sizes: The number of features of each modality; there are two or more.
        kernel: The width of the convolutions along the sequence.
        entangled: False leaves out the gates W, so each pair is a plain tensor product.
        dim: The size D of each modality's kets.
        measurements: The number of vectors v_k.
        num_classes: The number of logits.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        kernel: int = 1,
        entangled: bool = True,
        *,
        dim: int = DIM,
        measurements: int = MEASUREMENTS,
        num_classes: int = 2,
    ) -> None:
        super().__init__()
        if not isinstance(sizes, Sequence) or len(sizes) < 2:
            raise ValueError(f"sizes must list two or more modalities, not {sizes!r}")
        counts = {"kernel": kernel, "dim": dim, "measurements": measurements, "num_classes": num_classes}
        for name, count in [*counts.items(), *((f"sizes[{at}]", size) for at, size in enumerate(sizes))]:
            if type(count) is not int or count < 1:
                raise ValueError(f"{name} must be an int of at least 1, not {count!r}")
        if not isinstance(entangled, bool):
            raise ValueError(f"entangled must be True or False, not {entangled!r}")
        self.encoders = nn.ModuleList(Encoder(size, kernel, dim) for size in sizes)
        self.gates = nn.ModuleList(ql.Entanglement(dim, dim) for _ in combinations(sizes, 2) if entangled)
        self.measurement = ql.Measurement(dim * dim, measurements)
        self.classifier = classifier(measurements, num_classes)

    def pairs(self, modalities: Sequence[Tensor]) -> list[Any]:
        """The joint states `[B, L, D²]`, which are never stored, in the order of `itertools.combinations`."""
        if len(modalities) != len(self.encoders):
            raise ValueError(f"modalities must hold {len(self.encoders)} tensors, not {len(modalities)}")
        kets = [encode(features) for encode, features in zip(self.encoders, modalities, strict=True)]
        pairs = list(combinations(kets, 2))
        joins: Any = self.gates or [F.tensor_product] * len(pairs)
        return [join(x, y) for join, (x, y) in zip(joins, pairs, strict=True)]

    def forward(self, modalities: Sequence[Tensor], mask: Tensor) -> Tensor:
        """Logits `[B, classes]` from the aligned modalities `[B, L, F]`; `mask` `[B, L]` is false on padding."""
        # The padding is zeroed, or the convolution would mix it into its neighbours.
        modalities = [features.where(mask[..., None].bool(), 0) for features in modalities]
        largest = [self.measurement(pair, max_over=mask) for pair in self.pairs(modalities)]
        return self.classifier(torch.stack(largest).amax(0))
