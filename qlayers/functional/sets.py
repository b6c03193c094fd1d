"""Tokens in sets: the checks of `offsets`, and jagged tensors."""

from typing import Any, cast

import torch
from torch import Tensor

from qlayers.backends import native
from qlayers.runtime import checks
from qlayers.runtime.tensors import is_readable
from qlayers.states.links import carrier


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


def checked_offsets(offsets: object, name: str, tokens: tuple[int, ...], owner: Tensor) -> tuple[Tensor, Tensor | None]:
    """The offsets and, where that waits for no device, a `carrier` of the size of the largest set."""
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
    readable = is_readable(offsets)
    if readable and (longest := native.longest_set(offsets, tokens[0])) >= 0:
        return offsets, carrier(offsets, longest)
    message = (
        "offsets must start at zero, never fall and not pass the number of tokens; for sets of given sizes they are "
        "sizes.cumsum(0) - sizes"
    )
    if checks.offsets_in_one_launch(offsets, tokens[0], message):
        return offsets, None
    sizes = torch.cat([offsets, offsets.new_full((1,), tokens[0])])[1:] - offsets
    checks.forbid(torch.cat([offsets[:1] != 0, sizes < 0]), message)
    return offsets, carrier(offsets, int(sizes.max())) if readable and len(sizes) else None
