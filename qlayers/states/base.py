"""What every class of state shares with a tensor: batch axes, casts, a place in torch's pytrees and a fixed value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qlayers import _torch
from qlayers._torch_workarounds import install_workarounds
from qlayers.runtime import mps
from qlayers.runtime.record import DOUBLE
from qlayers.runtime.tensors import real_dtype

Self = TypeVar("Self", bound="Batched")


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    if isinstance(item, int | slice | torch.SymInt):
        return 1
    item = torch.as_tensor(item)
    return item.ndim if item.dtype == torch.bool else 1


class Batched:
    """A batch of states that is held in several tensors."""

    __array_ufunc__ = None  # a NumPy scalar would otherwise take a state for a sequence
    _NAME = ""  # as users know the class
    _shared: Sequence[tuple[Tensor, int]] = ()  # see `aliasing`
    _checkpoint: Any = None  # the reentrant checkpoint in whose first run the state was made

    def _intact(self: Self) -> Self:
        """The state itself, unless it has lost its value or its gradient. Every way of reading a state asks this."""
        if is_dynamo_compiling():
            install_workarounds()
            hasattr(self, "_unchanged")  # which becomes a guard, and so is asked again before each call of the graph
            return self
        for tensor, version in self._shared:
            if _torch.version_again(tensor) != version:
                raise RuntimeError(
                    f"a tensor {list(tensor.shape)} that this {self._NAME} was made from has been changed in place; "
                    "make the state from a .clone() of it, or make it again after the change"
                )
        current = None if torch.is_grad_enabled() else _torch.reentrant_checkpoint()
        if current is not self._checkpoint and self._loses_gradients(current):
            raise RuntimeError(
                f"this {self._NAME} enters or leaves a reentrant checkpoint, which follows the gradients of tensors "
                "alone; pass use_reentrant=False to checkpoint"
            )
        return self

    def _loses_gradients(self, current: Any) -> bool:
        if self._checkpoint is not None:  # it was made without gradients, in a run that will not be repeated for it
            return current is not None or torch.is_grad_enabled()
        return not any(current.needs_input_grad) and any([x is not None and x.requires_grad for x in self._tensors])

    @property
    def _unchanged(self) -> bool:
        return is_dynamo_compiling() or self._intact() is self

    @property
    def batch_shape(self) -> torch.Size:
        """The leading axes, over which a state is indexed."""
        raise NotImplementedError

    @property
    def _held(self) -> Tensor:
        """A tensor that has the state's precision and device."""
        raise NotImplementedError

    @property
    def _dim(self) -> int:
        """The last entry of the shape, which a product of many factors may have too large for `torch.Size`."""
        raise NotImplementedError

    @property
    def _tensors(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _converted(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        """The state that holds function(x) in the place of each tensor x."""
        raise NotImplementedError

    def _compact(self: Self) -> Self:
        """The same state, without what it holds and does not need."""
        return self

    @property
    def dtype(self) -> torch.dtype:
        return torch.complex128 if self._held.dtype in DOUBLE else torch.complex64

    @property
    def device(self) -> torch.device:
        return self._held.device

    def to(self: Self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast like `Tensor.to`. A real dtype sets the precision; the state stays complex."""
        target = torch.empty(0, dtype=real_dtype(self._held), device=self.device).to(*args, **kwargs)
        if not (target.is_floating_point() or target.is_complex()):
            raise TypeError(f"dtype must be complex or floating point, got {target.dtype}")
        real = real_dtype(target)
        complex_ = torch.complex128 if real == torch.float64 else torch.complex64
        casts = real != real_dtype(self._held) or target.device.type in mps.WITHOUT_DOUBLE
        flags = kwargs.get("non_blocking", False), kwargs.get("copy", False)

        def convert(x: Tensor) -> Tensor:
            dtype = complex_ if x.is_complex() else real if x.is_floating_point() else x.dtype
            return x.to(target.device, dtype if casts else x.dtype, *flags)

        return (self._compact() if casts or target.device != self.device else self)._converted(convert)

    def detach(self: Self) -> Self:
        return self._converted(Tensor.detach)

    def pin_memory(self: Self) -> Self:
        """As for a tensor. A `DataLoader` calls it."""
        return self._compact()._converted(lambda x: x.contiguous().pin_memory())

    def _checked_index(self, index: Any) -> tuple[Any, ...]:
        """The index with its ellipsis written out, so that it fits any tensor that starts with the batch axes."""
        index, batch = index if isinstance(index, tuple) else (index,), self.batch_shape
        reach = sum([_axes_taken(item) for item in index])
        if reach > len(batch):
            raise IndexError(
                f"too many indices: a {self._NAME} is indexed over its batch axes, "
                f"{list(batch)}, but the index names {reach}; for entries index .to_dense()"
            )
        for place, item in enumerate(index):
            if item is Ellipsis:
                return *index[:place], *[slice(None)] * (len(batch) - reach), *index[place + 1 :]
        return index

    def _checked_axis(self, dim: int) -> int:
        batch = self.batch_shape
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise TypeError(f"dim must be an int, got {dim!r}")
        if not -len(batch) <= dim < len(batch):
            raise IndexError(f"dim must be one of the batch axes {list(batch)}, got {dim}")
        return int(dim) % len(batch)

    def _checked_batch(self, batch: tuple[Any, ...]) -> torch.Size:
        """The shape that `reshape` is asked for, with −1 worked out."""
        batch = tuple(batch[0]) if len(batch) == 1 and isinstance(batch[0], Sequence) else batch
        try:
            return self._held.new_empty(()).expand(self.batch_shape).reshape(batch).shape
        except RuntimeError as error:
            raise ValueError(
                f"the batch axes {list(self.batch_shape)} of a {self._NAME} cannot become {list(batch)}"
            ) from error

    def unbind(self: Self, dim: int = 0) -> tuple[Self, ...]:
        raise NotImplementedError

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"a {self._NAME} with no batch axis has no length and cannot be iterated over")
        return self.batch_shape[0]

    def __iter__(self: Self) -> Iterator[Self]:
        return iter(self.unbind() if len(self) else ())

    def __bool__(self) -> bool:
        return True  # as for any object; otherwise Python would ask for the length


def over_batch(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    """Expand a tensor whose first axes broadcast to the batch."""
    return tensor if tensor.shape[: len(batch)] == batch else tensor.expand(*batch, *tensor.shape[len(batch) :])


def in_precision_of(kets: Tensor, real: Tensor) -> Tensor:
    """A real tensor in single precision, or in double if the kets are."""
    dtype = real_dtype(kets)
    return real if real.dtype == dtype else real.to(dtype)
