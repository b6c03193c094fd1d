"""Sliding windows over tokens. The window at position t holds the tokens t to t + n - 1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers import _torch
from qlayers.runtime import checks
from qlayers.runtime.tensors import known

Window = int | Sequence[int] | None
_ALWAYS_WHOLE = 16  # shorter windows are not cut to the sequence, which would compile once for each short length


def checked_window(window: int | Sequence[int]) -> int | tuple[int, ...]:
    several = isinstance(window, (tuple, list, range))
    given: tuple[Any, ...] = tuple(window) if isinstance(window, (tuple, list, range)) else (window,)
    lengths = tuple([checks.integer("each window", length) for length in given])
    if not lengths or min(lengths) < 1:
        raise ValueError(f"window must hold at least one token, got {window!r}; None mixes the whole sequence")
    return lengths if several else lengths[0]


def cut(tokens: Tensor, window: int | tuple[int, ...], outside: int) -> Tensor:
    """Lay a number for each token, `[..., L]`, out as `[..., L, n]`, or `[..., L, W, n]` for W lengths at once."""
    longest, count = window if isinstance(window, int) else max(window), tokens.shape[-1]
    if longest > _ALWAYS_WHOLE and known(longest > count):
        longest = max(count, 1)
    padded = pad(tokens, (0, longest), value=outside)
    # The overlapping strides of unfold put guards on a dynamic length, and vmap has no rule for its gradient.
    if torch.compiler.is_compiling() or _torch.transforms_active():
        windows = torch.stack([padded.narrow(-1, offset, count) for offset in range(longest)], -1)
    else:
        windows = padded.unfold(-1, longest, 1).narrow(-2, 0, count)
    if isinstance(window, int):
        return windows.contiguous()
    offsets = torch.arange(longest, device=tokens.device)
    return torch.where(torch.stack([offsets < length for length in window]), windows.unsqueeze(-2), outside)
