"""What a frozen layer has computed from its parameters, kept for as long as those stay as they were."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from qlayers import _torch
from qlayers.runtime.precision import precision
from qlayers.runtime.tensors import ORDINARY, FrozenParameter, runs_eagerly
from qlayers.states import DensityMatrix
from qlayers.states.aliasing import Shared as Versions
from qlayers.states.aliasing import versions_of

Value = TypeVar("Value")


class Budget:
    """The bytes that the tables of outcomes of one frozen net may take together."""

    def __init__(self, limit: int) -> None:
        self.limit, self.lock = limit, threading.RLock()
        self._tables: list[weakref.ref[Tensor]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget, (self.limit,)

    def left(self) -> int:
        self._tables = [table for table in self._tables if table() is not None]
        return self.limit - sum([table.nbytes for held in self._tables if (table := held()) is not None])

    def spend(self, table: Tensor) -> None:
        self._tables.append(weakref.ref(table))


class _Contents(NamedTuple):
    # Each tensor of the layer, with its address and version. The alias keeps that address from being reused.
    stamps: list[tuple[Tensor, Tensor, int, int | None]]
    values: dict[Hashable, tuple[Any, Versions]]
    outcomes: weakref.WeakKeyDictionary[DensityMatrix, tuple[Tensor, str]]


@contextlib.contextmanager
def _lasting(device: torch.device) -> Iterator[None]:
    """What is kept must not depend on the modes of the call that made it."""
    casts = torch.amp.is_autocast_available(device.type)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if casts else contextlib.nullcontext(),
    ):
        yield


def watch(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is nn.Parameter:
            tensor.__class__ = FrozenParameter


class Memo:
    """Copies and pickles of it are empty."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.contents: _Contents | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self.budget,)

    def _current(self, layer: nn.Module) -> _Contents | None:
        """None where the parameters must be read afresh: in a trace, when they learn, or when others compute them."""
        contents = self.contents
        tensors: list[Any] = [*layer._parameters.values(), *layer._buffers.values()]
        if layer._modules or _torch.is_watched():
            return None
        if contents is not None and len(tensors) == len(contents.stamps):
            for x, (known, _, address, version) in zip(tensors, contents.stamps, strict=True):
                if x is not known or x.requires_grad or x.data_ptr() != address or _torch.version_again(x) != version:
                    break
            else:
                return contents
        self.contents = None
        if not tensors or any(
            [x is None or x.requires_grad or _torch.version(x) is None or not runs_eagerly(x) for x in tensors]
        ):
            return None
        watch(tensors)  # also those that came by unpickling or assignment
        stamps = [(x, x.detach(), x.data_ptr(), _torch.version(x)) for x in tensors]
        self.contents = contents = _Contents(stamps, {}, weakref.WeakKeyDictionary())
        return contents

    def value(self, layer: nn.Module, key: Hashable, compute: Callable[[], Value]) -> Value | None:
        contents = self._current(layer)
        if contents is None:
            return None
        found = contents.values.get(key)
        # A caller may have changed what it was handed.
        if found is None or any([_torch.version_again(tensor) != version for tensor, version in found[1]]):
            with _lasting(contents.stamps[0][0].device):
                value = compute()
            found = value, versions_of([value])
            if any([type(tensor) not in ORDINARY for tensor, _ in found[1]]):  # `compute` read a tensor of an export
                return None
            contents.values[key] = found
        return found[0]

    def outcomes(
        self, layer: nn.Module, table: DensityMatrix, count: int, read: Callable[[DensityMatrix], Tensor]
    ) -> Tensor | None:
        """So many outcomes of each state of a frozen table, or None if the budget has no room for them."""
        contents = self._current(layer)
        if contents is None:
            return None
        found = contents.outcomes.get(table)
        if found is not None and found[1] == "float32":
            return found[0]
        exactness = precision(table.device.type, None)
        with self.budget.lock:  # threads that arrive together wait for one of them
            found = contents.outcomes.get(table)
            if found is not None and found[1] in ("float32", exactness):
                return found[0]
            if len(table) * count * table.dtype.to_real().itemsize > self.budget.left():
                return None
            with _lasting(table.device):
                outcomes = read(table)
            self.budget.spend(outcomes)
            contents.outcomes[table] = outcomes, exactness
        return outcomes
