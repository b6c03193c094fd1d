"""What torch does for tensors, done for slots. Axes of size one broadcast unless a function says otherwise."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qlayers.ops.pool.pool import POOL
from qlayers.ops.tensor.add import ADD
from qlayers.ops.tensor.cast import CAST
from qlayers.ops.tensor.concat import CONCAT
from qlayers.ops.tensor.constant import CONSTANT
from qlayers.ops.tensor.elementwise import ELEMENTWISE
from qlayers.ops.tensor.reciprocal import RECIPROCAL
from qlayers.ops.tensor.select import SELECT
from qlayers.ops.tensor.shift import SHIFT
from qlayers.planning.contraction import contract, labels
from qlayers.runtime.record import name_of
from qlayers.runtime.stages import Shape, Slot, emit
from qlayers.runtime.tensors import broadcast


def joint(*shapes: Sequence[Any]) -> Shape:
    return broadcast("slots", *shapes)


def ranked(slot: Slot, rank: int) -> Slot:
    """With leading axes of one, up to so many axes."""
    return slot.reshape(*[1] * (rank - slot.ndim), *slot.shape)


def expand(slot: Slot, *shape: Any) -> Slot:
    """Write the broadcast out. The shape may name only the leading axes, if it has as many as the slot's batch."""
    slot = ranked(slot, len(shape))
    axes = labels(slot.ndim)
    grown = {axis: size for axis, size, own in zip(axes, shape, slot.shape, strict=False) if own == 1}
    return contract(f"{axes}->{axes}", slot, sizes=grown) if any([x != 1 for x in grown.values()]) else slot


def any_to(mask: Slot, shape: Sequence[Any]) -> Slot:
    """Reduce a mask by `any` until it broadcasts to the shape."""
    mask = ranked(mask, len(shape))
    axes, extra = labels(mask.ndim), mask.ndim - len(shape)
    kept = {axis: own for axis, own, size in zip(axes[extra:], mask.shape[extra:], shape, strict=True) if size != 1}
    return contract(f"{axes}->{''.join(kept)}", mask).reshape(*[kept.get(axis, 1) for axis in axes[extra:]])


def as_dtype(slot: Slot, dtype: torch.dtype) -> Slot:
    if slot.dtype == dtype:
        return slot
    if {slot.dtype, dtype} <= {torch.float32, torch.complex64, torch.bool}:
        return contract("...->...", slot, dtype=dtype)
    if slot.is_complex() == dtype.is_complex:
        return emit(CAST, slot, name_of(dtype))
    return contract("...->...", slot, dtype=dtype)


def as_complex(slot: Slot) -> Slot:
    return slot if slot.is_complex() else as_dtype(slot, slot.dtype.to_complex())


def alike(*slots: Any) -> list[Any]:
    """All complex if any is. Those that are None stay so."""
    promote = any([slot is not None and slot.is_complex() for slot in slots])
    return [as_complex(slot) if promote and slot is not None else slot for slot in slots]


def constant(like: Slot, pattern: str, height: Any, width: Any, dtype: torch.dtype | None = None) -> Slot:
    return emit(CONSTANT, like.block.draft.anchor, pattern, height, width, name_of(dtype or like.dtype.to_real()))


def ones(like: Slot, *shape: Any) -> Slot:
    return expand(constant(like, "identities", 1, 1).reshape(), *shape)


def numbering(like: Slot, *shape: Any) -> Slot:
    """Each position's place in the flattened shape."""
    return constant(like, "range", math.prod(shape), 1, torch.int64).reshape(*shape)


def add(first: Slot, second: Slot) -> Slot:
    shape = joint(first.shape, second.shape)
    return emit(ADD, *[expand(slot, *shape).flatten() for slot in alike(first, second)]).reshape(*shape)


def times(first: Slot | None, second: Slot | None, own: int = 0) -> Any:
    """The product, where None stands for one. The first factor has `own` trailing axes that the second lacks."""
    if first is None or second is None:
        return second if first is None else first
    return contract(f"...{labels(own)},...->...{labels(own)}", first, second)


def squared_norm(kets: Slot) -> Slot:
    return contract("...d,...d*->...", kets, kets, dtype=kets.dtype.to_real())


def squared_modulus(values: Slot) -> Slot:
    return contract("...,...*->...", values, values, dtype=values.dtype.to_real())


def reciprocal(values: Slot, at_zero: float = 0.0) -> Slot:
    return emit(RECIPROCAL, values.flatten(), None, at_zero)[0].reshape(*values.shape)


def elementwise(values: Slot, function: str) -> Slot:
    return emit(ELEMENTWISE, values.flatten(), function).reshape(*values.shape)


def select(values: Slot, mask: Slot | None, own: int = 0) -> Slot:
    """Zero what the mask leaves out, or set it to −1 in picks. The values have `own` axes that the mask lacks."""
    if mask is None:
        return values
    tail = values.shape[values.ndim - own :]
    batch = joint(values.shape[: values.ndim - own], mask.shape)
    rows = expand(ranked(values, len(batch) + own), *batch).reshape(*batch, math.prod(tail))
    return emit(SELECT, rows, expand(mask, *batch)).reshape(*batch, *tail)


def both(first: Slot | None, second: Slot | None) -> Slot | None:
    return second if first is None else select(first, second)


def _along(slot: Slot, axis: int) -> tuple[Slot, Any, Callable[[Slot, Any], Slot]]:
    """The slot as rows that start at an axis, the size of one step along that axis, and the way back."""
    before, after = slot.shape[:axis], slot.shape[axis:][1:]
    return slot.flatten(axis), math.prod(after), lambda rows, length: rows.reshape(*before, length, *after)


def narrow(slot: Slot, axis: int, start: Any, length: Any, pads: bool = False) -> Slot:
    """As `Tensor.narrow`. With `pads` it is the adjoint: the slot stands at `start` among `length` zeros."""
    if start == 0 and length == slot.shape[axis]:
        return slot
    rows, step, back = _along(slot, axis)
    return back(emit(SHIFT, rows, start * step, length * step, pads), length)


def concat(slots: Sequence[Slot], axis: int) -> Slot:
    """Join slots along an axis that counts from the end. The axes before it broadcast."""
    if len(slots) == 1:
        return slots[0]
    halves = alike(concat(slots[: len(slots) // 2], axis), concat(slots[len(slots) // 2 :], axis))
    batch = joint(*[half.shape[:axis] for half in halves])
    first, second = [_along(expand(ranked(half, len(batch) - axis), *batch), axis) for half in halves]
    return first[2](emit(CONCAT, first[0], second[0]), halves[0].shape[axis] + halves[1].shape[axis])


def linear_in_rows(values: Slot, function: Callable[[Slot], Slot]) -> Slot:
    """Apply a real linear function of `[N, F]`, which gives `[..., F]`, to real or complex values `[N, ...]`."""
    found = function(values.flatten(1).as_real())
    return found.view(values.dtype, *found.shape[:-1], *values.shape[1:])


def take(values: Slot, picks: Slot, real: torch.dtype = torch.float32) -> Slot:
    """values[picks], and zero or false at −1."""
    if values.dtype == torch.bool:
        return as_dtype(take(as_dtype(values, real), picks), torch.bool)
    return linear_in_rows(values, lambda rows: emit(POOL, rows, None, picks.unsqueeze(-1), None, "given", False))
