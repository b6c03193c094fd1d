"""What a frozen layer has computed from its read-only parameters."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from qlayers.layers.read_only import trusted
from qlayers.planning.chain.bases import Outcomes
from qlayers.runtime.precision import precision_in_force
from qlayers.runtime.tensors import ORDINARY
from qlayers.states import DensityMatrix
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


@contextlib.contextmanager
def _lasting(device: torch.device) -> Iterator[None]:
    """What is kept must not depend on the modes of the call that made it."""
    casts = torch.amp.is_autocast_available(device.type)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if casts else contextlib.nullcontext(),
        trusted(),
    ):
        yield


class Memo:
    """Values that follow from the given parameters, which never change. Copies and pickles of it are empty."""

    def __init__(self, parameters: tuple[tuple[str, Tensor], ...], budget: Budget) -> None:
        self.parameters, self.budget, self.dtype = parameters, budget, parameters[0][1].dtype
        self.values: dict[Hashable, Any] = {}
        # For each frozen table, its outcomes and the precision of the products that gave them.
        self.outcomes: weakref.WeakKeyDictionary[DensityMatrix, tuple[Outcomes, str]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self.parameters, self.budget)

    def add_value(self, key: Hashable, compute: Callable[[], Value]) -> Value | None:
        with _lasting(self.parameters[0][1].device):
            value = compute()
        if any([type(tensor) not in ORDINARY for tensor, _ in versions_of([value])]):
            return None  # `compute` read a tensor of an export
        return self.values.setdefault(key, value)  # threads that arrive together then share one value

    def add_outcomes(
        self, table: DensityMatrix, count: int, read: Callable[[DensityMatrix], Outcomes]
    ) -> Outcomes | None:
        """So many outcomes of each state of a frozen table, or None if the budget has no room for them."""
        with self.budget.lock, _lasting(table.device):  # threads that arrive together wait for one of them
            exactness = precision_in_force(table.device.type)
            found = self.outcomes.get(table)
            if found is not None and found[1] in ("float32", exactness):
                return found[0]
            if len(table) * count * table.dtype.to_real().itemsize > self.budget.left():
                return None
            outcomes = read(table)
            self.budget.spend(outcomes.held)
            self.outcomes[table] = outcomes, exactness
        return outcomes
