"""What every class of state shares with a tensor: batch axes, casts and a place in torch's pytrees."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qlayers import backends

Self = TypeVar("Self", bound="Batched")
# Takes a tensor and the number of its axes that follow the batch; None for one that the whole batch shares.
Mapper = Callable[[Tensor, int | None], Tensor]


def known(condition: Any) -> bool:
    """Read a condition on sizes that only picks the cheaper algebra. It must not narrow an export's dynamic shapes."""
    if torch.compiler.is_exporting():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(condition)
    return True if condition else False  # noqa: SIM210  (torch.compile keeps bool() of a size symbolic)


def broadcast(what: str, *batches: Sequence[int]) -> tuple[int, ...]:
    """The shape to which batch shapes broadcast."""
    axes = max([len(batch) for batch in batches])
    result = [1] * axes
    for batch in batches:
        for axis, size in enumerate(batch, axes - len(batch)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                shapes = " and ".join(str(list(batch)) for batch in batches)
                raise ValueError(f"the batch axes of {what} must broadcast, got {shapes}; add axes of one")
    return tuple(result)


def expand(tensor: Tensor, batch: Sequence[int], own_axes: int) -> Tensor:
    return tensor.expand((*batch, *tensor.shape[tensor.ndim - own_axes :]))


def contract(equation: str, first: Tensor, second: Tensor) -> Tensor:
    """`einsum` in the operands' own precision. Unlike `matmul`, it makes no copies of an operand that broadcasts."""
    if backends.autocast_dtype(first.device.type) is None:
        return torch.einsum(equation, first, second)
    with torch.autocast(first.device.type, enabled=False):
        return torch.einsum(equation, first, second)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    if isinstance(item, int | slice | torch.SymInt):
        return 1
    item = torch.as_tensor(item)
    return item.ndim if item.dtype == torch.bool else 1


def reach(index: tuple[Any, ...]) -> int:
    """How many axes an index names."""
    return sum([_axes_taken(item) for item in index])


class Batched:
    """A batch of states that is held in several tensors."""

    __array_ufunc__ = None  # a NumPy scalar would otherwise take a state for a sequence

    @property
    def batch_shape(self) -> torch.Size:
        """The leading axes, over which a state is indexed."""
        raise NotImplementedError

    @property
    def _held(self) -> Tensor:
        """One of the complex tensors, which stands for the dtype and device of all."""
        raise NotImplementedError

    def _map(self: Self, function: Mapper) -> Self:
        raise NotImplementedError

    def _map_batch(self: Self, function: Callable[[Tensor, int], Tensor]) -> Self:
        """Rearrange the batch axes. Each tensor comes with all of them, and with the number of its other axes."""
        batch = self.batch_shape
        return self._map(lambda x, own: x if own is None else function(expand(x, batch, own), own))

    @property
    def dtype(self) -> torch.dtype:
        return self._held.dtype

    @property
    def device(self) -> torch.device:
        return self._held.device

    def to(self: Self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast like `Tensor.to`. A real dtype sets the precision; the state stays complex."""
        target = torch.empty(0, dtype=self._held.real.dtype, device=self.device).to(*args, **kwargs)
        if not (target.is_floating_point() or target.is_complex()):
            raise TypeError(f"dtype must be complex or floating point, got {target.dtype}")
        double = target.dtype in (torch.float64, torch.complex128)
        real, complex_ = (torch.float64, torch.complex128) if double else (torch.float32, torch.complex64)
        flags = kwargs.get("non_blocking", False), kwargs.get("copy", False)

        def convert(x: Tensor, _: int | None) -> Tensor:
            return x.to(
                target.device, complex_ if x.is_complex() else real if x.is_floating_point() else x.dtype, *flags
            )

        return self._map(convert)

    def detach(self: Self) -> Self:
        return self._map(lambda x, _: x.detach())

    def _checked_index(self, index: Any) -> tuple[Any, ...]:
        index = index if isinstance(index, tuple) else (index,)
        if reach(index) > len(self.batch_shape):
            raise IndexError(
                f"too many indices: a {type(self).__name__} is indexed over its batch axes, "
                f"{list(self.batch_shape)}, but the index names {reach(index)}; for entries index .to_dense()"
            )
        return index

    def __getitem__(self: Self, index: Any) -> Self:
        index = self._checked_index(index)
        return self._map_batch(lambda x, own: x[(*index, *[slice(None)] * own)])

    def unbind(self: Self, dim: int = 0) -> tuple[Self, ...]:
        """Split along a batch axis. In a loop over time its backward pass is cheaper than that of indexing."""
        batch = self.batch_shape
        if not -len(batch) <= dim < len(batch):
            raise IndexError(f"dim must be one of the batch axes {list(batch)}, got {dim}")
        axis = dim % len(batch)
        pieces: list[tuple[Tensor, ...]] = []

        def split(x: Tensor, _: int) -> Tensor:
            pieces.append(x.unbind(axis))
            return x

        whole = self._map_batch(split)

        def piece(position: int) -> Self:
            remaining = [parts[position] for parts in pieces]
            return whole._map(lambda x, own: x if own is None else remaining.pop(0))

        return tuple([piece(position) for position in range(batch[axis])])

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"a {type(self).__name__} with no batch axis has no length and cannot be iterated over")
        return self.batch_shape[0]

    def __iter__(self: Self) -> Iterator[Self]:
        return iter(self.unbind() if len(self) else ())

    def __bool__(self) -> bool:
        return True  # as for any object; otherwise Python would ask for the length


def register_state(cls: type, static: tuple[str, ...] = ()) -> None:
    """Make a dataclass a pytree. Static fields and absent tensors go in the context, so that every leaf is a tensor."""
    names = [field.name for field in dataclasses.fields(cls) if field.name not in static]

    def flatten(state: Any) -> tuple[list[Any], list[Any]]:
        present = [name for name in names if getattr(state, name) is not None]
        return [getattr(state, name) for name in present], [present, [getattr(state, name) for name in static]]

    def flatten_with_keys(state: Any) -> tuple[list[Any], list[Any]]:
        children, context = flatten(state)
        return [(pytree.GetAttrKey(name), child) for name, child in zip(context[0], children, strict=True)], context

    def unflatten(children: Any, context: list[Any]) -> Any:
        return cls(**dict(zip([*context[0], *static], [*children, *context[1]], strict=True)))

    name = f"qlayers.{cls.__name__}"
    pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
    torch.serialization.add_safe_globals([cls])
