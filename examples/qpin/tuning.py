"""Fine-tuning: an encoder's top layers learn under a head, from the cached states of the frozen layers below."""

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
        lengths = torch.zeros_like(present, dtype=torch.long).masked_scatter(present, mask.sum(1)).sum(1, keepdim=True)
        places = torch.arange(int(lengths.max()), device=mask.device) < lengths
        tokens = vectors[mask]  # they carry their positions already, so their order here is free
        with mixed_precision(tokens.device):
            for layer in self.layers:
                tokens = unpadded_layer(layer, tokens, places)
        vectors = torch.zeros_like(vectors).index_put((mask,), self.norm(tokens.float()))
        return self.head(vectors, words, mask, present, *speakers)


def unpadded_layer(layer: Any, tokens: Tensor, places: Tensor) -> Tensor:
    """A BERT layer on `tokens` [T, D], which fill the true `places` [B, L]. Only the attention pays for padding."""
    attention, rows = layer.attention.self, places.flatten().nonzero()[:, 0]

    def heads(x: Tensor) -> Tensor:
        padded = x.new_zeros(places.numel(), x.shape[1]).index_copy_(0, rows, x)
        return padded.view(*places.shape, attention.num_attention_heads, -1).transpose(1, 2)

    query, key, value = (heads(project(tokens)) for project in (attention.query, attention.key, attention.value))
    mixed = nn.functional.scaled_dot_product_attention(query, key, value, places[:, None, None])
    tokens = layer.attention.output(mixed.transpose(1, 2).reshape(places.numel(), -1).index_select(0, rows), tokens)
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
