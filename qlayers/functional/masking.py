"""Pooling over padded tokens."""

import torch
from torch import Tensor

from qlayers.ops.formulas import any_counts, maximum
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import may_hold


@entry
def masked_softmax(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """Take the softmax over the tokens that count.

    Args:
        scores: real `[..., L]`.
        mask: bool or integer `[..., L]` or `[L]`, nonzero where a token counts.

    Returns:
        Weights `[..., L]` that sum to one; zero under a false mask, also in a row where nothing counts.

    Example:
        >>> masked_softmax(torch.zeros(2, 3), torch.tensor([[1, 1, 0], [0, 0, 0]]))
        tensor([[0.5000, 0.5000, 0.0000],
                [0.0000, 0.0000, 0.0000]])
    """
    checks.numbers("scores", scores, "[..., L]", 1, real=True)
    mask = checks.mask(mask, scores.shape, scores)
    if mask is None:
        return scores.softmax(-1)
    scores, empty = torch.where(mask, scores, -torch.inf), ~any_counts(mask)
    if not may_hold(empty):
        return scores.softmax(-1)
    scores = torch.where(empty, 0, scores)
    return torch.where(mask, scores.softmax(-1), 0)


@entry
def masked_max(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Take the maximum of each feature over the tokens that count.

    Args:
        values: real `[..., L, G]`.
        mask: bool or integer `[..., L]` or `[L]`, nonzero where a token counts.

    Returns:
        `[..., G]`; zero where nothing counts. Tokens that tie share the gradient.

    Example:
        >>> masked_max(torch.tensor([[1.0, -5.0], [2.0, -6.0], [9.0, 9.0]]), torch.tensor([1, 1, 0]))
        tensor([ 2., -5.])
    """
    checks.numbers("values", values, "[..., L, G]", 2, real=True)
    mask = checks.mask(mask, values.shape[:-1], values)
    if mask is None:
        return values.sum(-2) if values.shape[-2] == 0 else values.amax(-2)
    return maximum(values, mask)
