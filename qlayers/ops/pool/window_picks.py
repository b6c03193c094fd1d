"""Lay the picks of tokens `[..., L]` out in sliding windows, `[..., L, W, n]`, for W lengths of at most n.

The window at position t holds the tokens from t on. Places past its length, or past the last token, get −1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operation, register


def window_picks(picks: Tensor, lengths: Sequence[int], windows: int, longest: int) -> Tensor:
    count, steps = picks.shape[-1], torch.arange(longest, device=picks.device)
    tokens = (torch.arange(count, device=picks.device).unsqueeze(-1) + steps).clamp_max(count)
    inside = torch.stack([steps < length for length in lengths])
    return pad(picks, (0, 1), value=-1)[..., torch.where(inside, tokens.unsqueeze(-2), count)]


WINDOW_PICKS = register(
    Operation(
        "window_picks",
        window_picks,
        operands={"picks": operands.picks("... tokens")},
        options={"lengths": ((1, 3, 9),), "windows": (3,), "longest": (4,)},
        results={"result": Buffer("... tokens windows longest", torch.int64)},
        fit=lambda sizes, options: (sizes, (options[0], len(options[0]), options[2])),
        follows_precision=False,
        invariant=lambda result: result.float(),
    )
)
