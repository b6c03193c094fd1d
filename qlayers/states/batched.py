"""What every class of state shares with a tensor: batch axes, casts, a place in torch's pytrees and a fixed value."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qlayers import _torch
from qlayers._torch_workarounds import install_workarounds
from qlayers.runtime.record import DOUBLE
from qlayers.runtime.repeats import collapsed, repeated_axes
from qlayers.runtime.tensors import expand

Self = TypeVar("Self", bound="Batched")
Held = TypeVar("Held")
# Takes a tensor and the number of its axes that follow the batch; None for one that the whole batch shares.
Mapper = Callable[[Tensor, int | None], Tensor]
# Each tensor that a state holds, with the count of its changes in place at the state's making.
Versions = tuple[tuple[Tensor, int | None], ...]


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
    _NAME = ""  # as users know the class
    _versions: Versions = ()

    def __post_init__(self) -> None:
        if not is_dynamo_compiling():  # which has no counts; there `keep` copies
            self._versions = versions_of(vars(self).values())

    def _intact(self: Self) -> Self:
        """The state itself, unless it has lost its value. Every way of reading a state asks this first."""
        if is_dynamo_compiling():
            install_workarounds()
            hasattr(self, "_unchanged")  # which becomes a guard, and so is asked again before each call of the graph
            return self
        for tensor, version in self._versions:
            if version is not None and _torch.version_again(tensor) != version:
                raise RuntimeError(
                    f"a tensor {list(tensor.shape)} that this {self._NAME} was made from has been changed in place; "
                    "make the state from a .clone() of it, or make it again after the change"
                )
        return self

    @property
    def _unchanged(self) -> bool:
        return is_dynamo_compiling() or self._intact() is self

    def _is_intact(self) -> bool:
        return all([_torch.version(tensor) == version for tensor, version in self._versions])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._intact()).items() if not name.startswith("_")}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.__post_init__()

    @property
    def batch_shape(self) -> torch.Size:
        """The leading axes, over which a state is indexed."""
        raise NotImplementedError

    @property
    def _held(self) -> Tensor:
        """The kets or matrices, or some of them, which stand for the precision and device of all."""
        raise NotImplementedError

    @property
    def _dim(self) -> int:
        """The last entry of the shape, which may be quicker to find than the rest."""
        raise NotImplementedError

    def _map(self: Self, function: Mapper) -> Self:
        raise NotImplementedError

    def _map_batch(self: Self, function: Callable[[Tensor, int], Tensor]) -> Self:
        """Rearrange the batch axes. Each tensor comes with all of them, and with the number of its other axes."""
        batch = self.batch_shape
        return self._map(lambda x, own: x if own is None else function(expand(x, batch, own), own))

    @property
    def dtype(self) -> torch.dtype:
        return torch.complex128 if self._held.dtype in DOUBLE else torch.complex64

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

        return self._intact()._map(convert)

    def detach(self: Self) -> Self:
        return self._intact()._map(lambda x, _: x.detach())

    def pin_memory(self: Self) -> Self:
        """As for a tensor. A `DataLoader` calls it."""
        return self._intact()._map(lambda x, _: x.contiguous().pin_memory())

    def _checked_index(self, index: Any) -> tuple[Any, ...]:
        index = index if isinstance(index, tuple) else (index,)
        if reach(index) > len(self._intact().batch_shape):
            raise IndexError(
                f"too many indices: a {self._NAME} is indexed over its batch axes, "
                f"{list(self.batch_shape)}, but the index names {reach(index)}; for entries index .to_dense()"
            )
        return index

    def __getitem__(self: Self, index: Any) -> Self:
        index = self._checked_index(index)
        return keep(self)._map_batch(lambda x, own: x[(*index, *[slice(None)] * own)])

    def unbind(self: Self, dim: int = 0) -> tuple[Self, ...]:
        """Split along a batch axis. In a loop over time its backward pass is cheaper than that of indexing."""
        batch = self._intact().batch_shape
        if not -len(batch) <= dim < len(batch):
            raise IndexError(f"dim must be one of the batch axes {list(batch)}, got {dim}")
        axis = dim % len(batch)
        pieces: list[tuple[Tensor, ...]] = []

        def split(x: Tensor, _: int) -> Tensor:
            pieces.append(x.unbind(axis))
            return x

        whole = keep(self)._map_batch(split)

        def piece(position: int) -> Self:
            remaining = [parts[position] for parts in pieces]
            return whole._map(lambda x, own: x if own is None else remaining.pop(0))

        return tuple([piece(position) for position in range(batch[axis])])

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"a {self._NAME} with no batch axis has no length and cannot be iterated over")
        return self.batch_shape[0]

    def __iter__(self: Self) -> Iterator[Self]:
        return iter(self.unbind() if len(self) else ())

    def __bool__(self) -> bool:
        return True  # as for any object; otherwise Python would ask for the length


def versions_of(values: Any) -> Versions:
    found: Versions = ()
    for value in values:
        if value is None or type(value) is str:  # much quicker to rule out than by the tests below
            continue
        if isinstance(value, Tensor):
            found += ((value, _torch.version(value)),)
        elif isinstance(value, Batched):
            found += value._versions
        elif isinstance(value, tuple):
            found += versions_of(value)
    return found


def keep(value: Held, copy: bool = True) -> Held:
    """Make a tensor or state fit to be held by a state that outlives the call.

    Made under `no_grad`, that state sends no gradient. It gets a `copy` of a tensor whose changes it could not see:
    torch counts none in inference mode or a compiled graph, and fused optimisers and FSDP hide theirs.
    """
    held: Any = value
    if held is None:
        return value
    tracks = torch.is_grad_enabled() or torch.jit.is_tracing()  # which traces again under no_grad, and compares
    if isinstance(held, Batched):
        return value if tracks else cast(Held, held.detach())
    unseen = is_dynamo_compiling() or _torch.version(held) is None or _torch.may_view_a_parameter(held)
    if held.requires_grad and not tracks:
        held = held.detach()
    if not (copy and unseen):
        return held
    return copy_of(held)


def copy_of(tensor: Any) -> Any:
    """A clone that does not write an expanded axis out."""
    if torch.compiler.is_compiling():
        return tensor.clone()
    axes = repeated_axes([tensor], tensor.ndim)
    return collapsed(tensor, axes).clone().expand(tensor.shape) if axes else tensor.clone()


def in_precision_of(kets: Tensor, real: Tensor) -> Tensor:
    """Mixed-precision tools cast the real fields of a dataclass that enters a module, and leave the complex ones."""
    dtype = torch.float64 if kets.dtype in DOUBLE else torch.float32
    return real if real.dtype == dtype else real.to(dtype)


def map_field(function: Mapper, value: Any, own: int) -> Any:
    """Map a tensor with `own` axes after the batch, None, or a state whose last batch axis is that of the tokens."""
    if isinstance(value, Batched):
        return value._map(lambda x, inner: function(x, None if inner is None else inner + 1))
    return None if value is None else function(value, own)


def register_state(cls: type[Self]) -> type[Self]:
    """Make a dataclass a pytree. Static fields and absent tensors go in the context, so that every leaf is a tensor."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static = [field.name for field in fields if field.metadata.get("static")]
    names = [field.name for field in fields if field.name not in static]

    def flatten(state: Any) -> tuple[list[Any], list[Any]]:
        present = [name for name in names if getattr(state._intact(), name) is not None]
        return [getattr(state, name) for name in present], [present, [getattr(state, name) for name in static]]

    def unflatten(children: Any, context: list[Any]) -> Any:
        return cls(**dict(zip([*context[0], *static], [*children, *context[1]], strict=True)))

    _torch.register_pytree(cls, f"qlayers.{cls.__name__}", flatten, unflatten)
    torch.serialization.add_safe_globals([cls])
    return cls
