"""QPIN (Zhang et al., Acta Electronica Sinica 50(8), 2022), reconstructed from its abstract, figures and tables.

This file needs only torch and qlayers, so it can be copied into another project. Two dialogues, of three turns and one:

    >>> net = QPIN(Design(context_turns=2), dim=768, num_words=1000, num_speakers=0, num_classes=2)
    >>> present = torch.tensor([[True, True, True], [True, False, False]])
    >>> vectors = torch.randn(4, 12, 768)  # an encoder's standardised vectors, for 12 tokens of each turn
    >>> words, mask = torch.randint(1001, (4, 12)), torch.ones(4, 12, dtype=torch.bool)
    >>> net(vectors, words, mask, present).shape
    torch.Size([2, 2])
"""

from dataclasses import dataclass
from math import isqrt

import torch
from torch import Tensor, nn

import qlayers as ql
from qlayers.functional import mix, superpose, tensor_product

# Amplitudes, in a turn's superposition, of its words, its position and its speaker's name.
PARTS = (1.0, 1.5, 1.0)
CHOICES = {
    "variant": ("qm", "cnn", "qm-cnn"),
    "composition": ("mixture", "product"),
    "speakers": ("none", "name", "factor", "both"),
}


def check_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < least:
            raise ValueError(f"{name} must be an int of at least {least}, not {count!r}")


@dataclass(frozen=True)
class Design:
    """The hyperparameters of the net's architecture."""

    variant: str = "qm"  # measure ρ, convolve it, or both
    composition: str = "mixture"  # how the utterance joins its context
    speakers: str = "none"  # whether the net reads `names`, the factors of `speakers`, or both
    context_turns: int = 4
    measurements: int = 1400
    cnn_dim: int = 36  # the size of the matrix to convolve
    dropout: float = 0.6

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        check_counts(0, context_turns=self.context_turns)
        check_counts(1, measurements=self.measurements, cnn_dim=self.cnn_dim)
        if not isinstance(self.dropout, int | float) or not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout!r}")


class QPIN(nn.Module):
    """Classifies an utterance, turn 0, given the turns before it.

    w_j = unit(h_j) ⊙ exp(i φ[word j])                  a word, from its encoder vector h_j
    u_c = unit(unit(Σ_j w_j) + 1.5 position_c + name_c)  a turn
    ρ   = Σ_c λ_c u_c u_c†                              mixture; the product mixes u_0 ⊗ u_c over c ≥ 1
    p_g = ⟨v_g|ρ|v_g⟩                                   QM; CNN convolves (Re ρ, Im ρ) instead
    """

    def __init__(self, design: Design, dim: int, num_words: int, num_speakers: int, num_classes: int) -> None:
        super().__init__()
        check_counts(0, num_words=num_words, num_speakers=num_speakers)
        check_counts(1, dim=dim, num_classes=num_classes)
        self.design, self.product = design, design.composition == "product"
        # Row 0 of both tables stays zero, and stands for everything that was not seen in training.
        self.word_phase = nn.Embedding.from_pretrained(torch.zeros(1 + num_words, dim), False, padding_idx=0)
        self.speaker_score = nn.Embedding.from_pretrained(torch.zeros(1 + num_speakers, 1), False, padding_idx=0)
        self.turn_score = nn.Parameter(torch.zeros(1 + design.context_turns))
        self.position = ql.ComplexEmbedding.from_pretrained(first_positions(design.context_turns, dim), freeze=False)
        width = 0
        if "qm" in design.variant:
            self.measurement = ql.Measurement((dim, dim) if self.product else dim, design.measurements, scaled=True)
            self.probability_norm = nn.BatchNorm1d(design.measurements)
            width += design.measurements
        if "cnn" in design.variant:
            reduced = isqrt(design.cnn_dim) if self.product else design.cnn_dim
            self.projection = nn.Parameter(torch.randn(dim, reduced, 2) / dim**0.5)
            self.cnn = DensityCNN()
            width += DensityCNN.WIDTH
        self.head = nn.Sequential(
            nn.Dropout(design.dropout), nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, num_classes)
        )

    def compose(self, turns: Tensor, weights: Tensor, present: Tensor) -> ql.DensityMatrix:
        if not self.product:
            return mix(turns, weights, present)
        alone = ~present[:, 1:].any(1, keepdim=True)  # an utterance with no context is paired with itself
        return mix(tensor_product(turns[:, :1], turns), weights, torch.cat([alone, present[:, 1:]], 1))

    def forward(
        self,
        vectors: Tensor,
        words: Tensor,
        mask: Tensor,
        present: Tensor,
        speakers: Tensor | None = None,
        names: Tensor | None = None,
    ) -> Tensor:
        """Logits [B, classes].

        `present` [B, U] marks the N turns that exist: the utterance, then `context_turns` more from the newest.
        They have `vectors` [N, L, D], `words` and `mask` [N, L]. Words and speakers are numbered from 1; 0 is unknown.
        `speakers` [B, U] and the vectors of their `names` [B, U, D] are read only where `Design.speakers` says so.
        """
        if present.shape[1:] != self.turn_score.shape:
            raise ValueError(f"present must have the shape [B, {len(self.turn_score)}], not {list(present.shape)}")
        present = present != 0
        if not torch.compiler.is_compiling() and present.is_cpu and len(vectors) != (count := int(present.sum())):
            raise ValueError(f"vectors must have a row for each of the {count} present turns, not {len(vectors)}")
        if self.design.speakers in ("none", "name"):
            speakers = torch.zeros_like(present, dtype=torch.long)
        if self.design.speakers in ("none", "factor"):
            names = vectors.new_zeros(*present.shape, vectors.shape[-1])
        if speakers is None or names is None:
            raise ValueError(f"{'names' if names is None else 'speakers'} must be given for {self.design}")
        text = superpose(vectors, self.word_phase(words), mask=mask)
        text = text.new_zeros(names.shape).index_put((present,), text)
        position = self.position(torch.arange(present.shape[1], device=present.device)).expand_as(text)
        turns = superpose(torch.stack([text, position, names.to(text.dtype)], 2), weights=names.new_tensor(PARTS))

        # These are the weights λ. Initially the utterance weighs as much as its whole context.
        weights = (self.turn_score + self.speaker_score(speakers)[..., 0]).exp()
        weights = torch.cat([weights[:, :1], weights[:, 1:] / present[:, 1:].sum(1, keepdim=True).clamp(min=1)], 1)

        features = []
        if "qm" in self.design.variant:
            features.append(self.probability_norm(self.measurement(self.compose(turns, weights, present))))
        if "cnn" in self.design.variant:
            reduced = turns @ torch.view_as_complex(self.projection.to(turns.real.dtype))
            features.append(self.cnn(self.compose(reduced, weights, present).to_dense()))
        return self.head(torch.cat(features, 1))


def first_positions(context_turns: int, dim: int) -> Tensor:
    """Initial position vectors: a random one for the utterance, and small variations of another for the context.

    The Born rule ignores a ket's sign, and a mixture ignores the order of its terms. Interference with these vectors
    gives each probability terms that are linear in the words, and that differ between the utterance and its context.
    """
    context = torch.randn(dim) + 0.4 * torch.randn(context_turns, dim)
    return torch.cat([torch.randn(1, dim), context])


class DensityCNN(nn.Module):
    """Eight 5×5 filters over (Re ρ, Im ρ), max pooling, sixteen 3×3 filters, max pooling."""

    WIDTH = 16 * 6 * 6

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(2, 8, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)),
            *(nn.Conv2d(8, 16, 3, padding=1), nn.AdaptiveMaxPool2d(6), nn.Flatten(), nn.BatchNorm1d(self.WIDTH)),
        )

    def forward(self, rho: Tensor) -> Tensor:
        return self.layers(torch.view_as_real(rho * rho.shape[-1]).movedim(-1, 1).to(next(self.parameters()).dtype))
