"""Tokens in sets: the checks of `offsets`, jagged tensors, and the form that pools the tokens of each set."""

from typing import Any, cast

import torch
from torch import Tensor

from qlayers.functional import windows
from qlayers.runtime import checks
from qlayers.states import DensityMatrix, Picked, Segmented
from qlayers.states.batched import keep


def is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_nested and value.layout == torch.jagged


def unjagged(offsets: Tensor | None, **tensors: Any) -> tuple[Any, ...]:
    """The offsets and the flat tokens of a first tensor that is jagged, and of the others that are."""
    (name, first), *others = tensors.items()
    if offsets is not None:
        raise ValueError(f"offsets cannot be given beside a jagged {name}, which has its own")
    if not isinstance(first.shape[1], torch.SymInt):
        raise ValueError(f"{name} must be jagged along its tokens, the second axis, got {list(first.shape)}")
    if first.lengths() is not None:  # there are gaps between its sets
        first = cast(Any, torch.nested.as_nested_tensor(list(first.unbind()), layout=torch.jagged))
    found = [first.offsets()[:-1], first.values()]
    for other_name, other in others:
        if is_jagged(other):
            message = f"{other_name} must have sets of the sizes that {name} has, with no gaps between them"
            if other.shape[0] != first.shape[0] or other.lengths() is not None:
                raise ValueError(message)
            checks.forbid(other.offsets() != first.offsets(), message)
        found.append(other.values() if is_jagged(other) else other)
    return tuple(found)


def checked_offsets(offsets: object, name: str, tokens: tuple[int, ...], owner: Tensor) -> Tensor:
    offsets = checks.tensor("offsets", offsets)
    if offsets.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"offsets must be torch.int64 or torch.int32, got {offsets.dtype}")
    if offsets.ndim != 1 or len(tokens) != 1:
        raise ValueError(
            f"offsets must be [B], and {name} must then have one axis of tokens, got offsets {list(offsets.shape)} and "
            f"tokens {list(tokens)}; put the tokens of all sets one after another"
        )
    checks.same_device("offsets", offsets, name, owner)
    offsets = offsets.long()
    bounds = torch.cat([offsets, offsets.new_full((1,), tokens[0])])
    checks.forbid(
        torch.cat([offsets[:1] != 0, bounds[1:] < offsets]),
        "offsets must start at zero, never fall and not pass the number of tokens; for sets of given sizes they are "
        "sizes.cumsum(0) - sizes",
    )
    return keep(offsets)


def pooled(
    base: DensityMatrix,
    sizes: Tensor | None,
    picks: Tensor,
    weights: Tensor | None,
    weighting: str,
    window: int | tuple[int, ...] | None,
    offsets: Tensor | None,
) -> DensityMatrix:
    """Pool the base states that tokens `[..., L]` pick: over the last axis, in windows, or between offsets."""
    if offsets is not None:
        if window is not None:
            raise ValueError("window cannot be combined with offsets; pad the sets to [B, L] and pass a mask")
        return Segmented(base, picks, weights, sizes, weighting, offsets=offsets)
    if window is not None:
        picks, weights = windows.cut(picks, window, -1), None if weights is None else windows.cut(weights, window, 0)
    return Picked(base, picks, weights, sizes, weighting)
