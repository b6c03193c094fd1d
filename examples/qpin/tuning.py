"""Fine-tuning an encoder's top layers under a head, on the cached outputs of the frozen layers below."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from examples.common.features import mixed_precision


class Tuned(nn.Module):
    """A copy of some BERT layers, in which a dialogue's turns attend to each other. It has QPIN's arguments."""

    def __init__(self, layers: nn.ModuleList, dim: int, head: nn.Module) -> None:
        super().__init__()
        self.layers, self.head = copy.deepcopy(layers), head
        self.norm = nn.BatchNorm1d(dim, affine=False)  # fixed statistics would go stale as the layers learn

    def forward(self, vectors: Tensor, words: Tensor, mask: Tensor, present: Tensor, *speakers: Tensor) -> Tensor:
        lengths = torch.zeros_like(present, dtype=torch.long).masked_scatter(present, mask.sum(1)).sum(1).tolist()
        tokens = vectors[mask]  # the vectors already encode their positions, so their order here does not matter
        with mixed_precision(tokens.device):
            for layer in self.layers:
                tokens = unpadded_layer(layer, tokens, lengths)
        vectors = torch.zeros_like(vectors).index_put((mask,), self.norm(tokens.float()))
        return self.head(vectors, words, mask, present, *speakers)


def unpadded_layer(layer: Any, tokens: Tensor, lengths: list[int]) -> Tensor:
    """A BERT layer on concatenated sequences, `tokens` [T, D]. With padding, a batch would be over twice as large."""
    attention = layer.attention.self
    queries, keys, values = (
        project(tokens).float().view(1, len(tokens), attention.num_attention_heads, -1).split(lengths, 1)
        for project in (attention.query, attention.key, attention.value)
    )
    with torch.autocast(tokens.device.type, enabled=False):  # on a CPU, such short attention is slower in bfloat16
        mixed = [
            nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in sequence)).transpose(1, 2)
            for sequence in zip(queries, keys, values, strict=True)
        ]
    tokens = layer.attention.output(torch.cat(mixed, 1).reshape_as(tokens), tokens)
    return layer.output(layer.intermediate(tokens), tokens)


class LinearHead(nn.Module):
    """The baseline: a linear layer on the mean vectors of the utterance and its context, and the speaker's name."""

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(3 * dim, num_classes)

    def forward(
        self, vectors: Tensor, words: Tensor, mask: Tensor, present: Tensor, _: Tensor, names: Tensor
    ) -> Tensor:
        means = (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        turns = torch.zeros_like(names).index_put((present,), means)
        return self.linear(torch.cat([*utterance_and_context(turns, present), names[:, 0] * names.shape[-1] ** 0.5], 1))


def utterance_and_context(turns: Tensor, present: Tensor) -> list[Tensor]:
    """The first of `turns` [B, U, D], and the mean of the others that are `present`."""
    context = present[:, 1:, None]
    return [turns[:, 0], (turns[:, 1:] * context).sum(1) / context.sum(1).clamp(min=1)]
