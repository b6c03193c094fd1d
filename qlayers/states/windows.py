"""Sliding windows over tokens. The window at position t holds the tokens t to t + n - 1.

Its `shares`, `[..., L, n]` or `[..., L, W, n]` for W lengths at once, say how much of each of them it takes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers import _torch
from qlayers.runtime.tensors import contract, known

_ALWAYS_WHOLE = 16  # shorter windows are not cut to the sequence, which would compile once for each short length
_LONGEST_BAND = 256  # a band matrix grows with L², so longer sequences add shifted copies instead


def slide(tokens: Tensor, length: int, own_axes: int) -> Tensor:
    """`[..., L, *own]` → `[..., L, length, *own]`, with zeros past the end."""
    axis = tokens.ndim - own_axes - 1
    padded = pad(tokens, (0, 0) * own_axes + (0, length))
    # The overlapping strides of unfold put guards on a dynamic length, and vmap has no rule for its gradient.
    if torch.compiler.is_compiling() or _torch.transforms_active():
        return torch.stack([padded.narrow(axis, offset, tokens.shape[axis]) for offset in range(length)], axis + 1)
    return padded.unfold(axis, length, 1).narrow(axis, 0, tokens.shape[axis]).movedim(-1, axis + 1)


def cut(tokens: Tensor, window: int | tuple[int, ...]) -> Tensor:
    """Lay a number for each token, `[..., L]`, out like the shares, with zeros outside each window."""
    longest = window if isinstance(window, int) else max(window)
    if longest > _ALWAYS_WHOLE and known(longest > tokens.shape[-1]):
        longest = max(tokens.shape[-1], 1)
    windows = slide(tokens, longest, 0)
    if isinstance(window, int):
        return windows
    offsets = torch.arange(longest, device=tokens.device)
    return torch.where(torch.stack([offsets < length for length in window]), windows.unsqueeze(-2), 0)


def combine(values: Tensor, shares: Tensor) -> Tensor:
    """Sum real values `[..., L, F]` of the tokens over each window: `[..., L, F]`, or `[..., L, W, F]`."""
    if shares.ndim == values.ndim:
        return combine(values, shares.unsqueeze(-2)).squeeze(-2)
    tokens, features, length = values.shape[-2], values.shape[-1], shares.shape[-1]
    if known(tokens <= _LONGEST_BAND) and known(tokens <= 4 * features):
        positions = torch.arange(tokens, device=values.device)
        offsets = positions - positions[:, None, None]
        columns = torch.where((offsets >= 0) & (offsets < length), offsets, length)
        band = pad(shares, (0, 1)).gather(-1, columns.expand(*shares.shape[:-1], tokens))
        return contract("...tws,...sf->...twf", band, values)
    padded = pad(values, (0, 0, 0, length)).unsqueeze(-2)
    first, *later = shares.unsqueeze(-2).unbind(-1)
    total = first * values.unsqueeze(-2)
    for offset, share in enumerate(later, 1):
        total = torch.addcmul(total, share, padded.narrow(-3, offset, tokens))
    return total
