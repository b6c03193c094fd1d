"""Static word vectors, which stand in for GloVe: the input embeddings of a pretrained model, reduced by PCA."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from examples.common.cli import InputError
from examples.common.features import load_pretrained

LONGEST = 64  # word pieces; longer texts are cut


@dataclass(frozen=True)
class WordTable:
    """Some texts as word pieces, and a vector for each piece that occurs in them. Piece 0 is the padding."""

    vectors: Tensor  # [V, D]
    ids: Tensor  # [N, L]

    def pad(self, texts: Tensor) -> Tensor:
        """The ids `[..., L]` of the texts `[...]`, padded to the longest of these."""
        ids = self.ids[texts]
        return ids[..., : max(1, int((ids != 0).sum(-1).max()))]


def word_table(texts: Sequence[str], encoder: str, dim: int, constant: float = 0.0) -> WordTable:
    """Splits the texts into the encoder's word pieces. None of its layers runs.

    Args:
        texts: All that the table is to serve. It reads no labels.
        encoder: A model on the Hugging Face hub, or a folder.
        dim: D. The principal components are scaled to a mean length of one.
        constant: The first coordinate of every vector. A measurement cannot tell ψ from -ψ, but it can tell (c, ψ) from
            (c, -ψ).
    """
    tokenizer, model = load_pretrained(encoder)
    embeddings = model.get_input_embeddings().weight.detach()
    if not 2 <= dim <= embeddings.shape[1] + 1:
        raise InputError(f"the dimension must be from 2 to {embeddings.shape[1] + 1} for this encoder, not {dim}")
    pieces = tokenizer(list(texts), add_special_tokens=False, truncation=True, max_length=LONGEST)
    padded = pad_sequence([torch.tensor(ids or [-1]) for ids in pieces["input_ids"]], True, -1)
    used = padded[padded >= 0].unique()
    vectors = embeddings[used].float()
    vectors -= vectors.mean(0)
    vectors = vectors @ torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, 1 - dim :]
    vectors = torch.cat([torch.full((len(used), 1), constant), vectors / vectors.norm(dim=1).mean()], 1)
    return WordTable(torch.cat([torch.zeros(1, dim), vectors]), torch.searchsorted(used, padded, right=True))
