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
from qlayers.states import DensityMatrix, ProductState, tables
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


def has_same_layout(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors_of(item)]
    if isinstance(value, DensityMatrix | Outcomes | ProductState):
        return _tensors_of(value.factors if isinstance(value, ProductState) else value.tensors)
    return [value] if isinstance(value, Tensor) else []


def _overwrite(value: Any, compute: Callable[[], Any], device: torch.device) -> bool:
    """Compute a value again, into the memory that it has. Return False if it no longer fits there."""
    with _lasting(device):
        old, new = _tensors_of(value), _tensors_of(compute())
        if len(old) != len(new) or not all(map(has_same_layout, old, new)):
            return False
        for target, source in zip(old, new, strict=True):
            target.copy_(source)
    if isinstance(value, DensityMatrix | ProductState):
        value._shared = versions_of([tensor for tensor, _ in value._shared])
    return True


_with_outcomes: "weakref.WeakSet[Memo]" = weakref.WeakSet()


class Memo:
    """Values that follow from the given parameters, which never change. Copies and pickles of it are empty.

    New parameters get a new memo. It takes over the values that CUDA graphs read, to compute them again in place.
    Nothing is added during a capture, whose kernels do not run.
    """

    def __init__(
        self, parameters: tuple[tuple[str, Tensor], ...], budget: Budget, previous: "Memo | None" = None
    ) -> None:
        self.parameters, self.budget = parameters, budget
        self.dtype, self.device = parameters[0][1].dtype, parameters[0][1].device
        # What graphs read, each with the function that gives it.
        self._values_in_graphs: dict[Hashable, tuple[Any, Callable[[], Any]]] = {}
        self._outcomes_in_graphs: dict[DensityMatrix, tuple[Outcomes, Callable[[DensityMatrix], Outcomes]]] = {}
        if previous is not None and (previous.dtype, previous.device) == (self.dtype, self.device):
            self._values_in_graphs |= previous._values_in_graphs
            self._outcomes_in_graphs |= previous._outcomes_in_graphs
        self.values: dict[Hashable, Any] = {}
        # For each frozen table, its outcomes and the precision of the products that gave them.
        self.outcomes: weakref.WeakKeyDictionary[DensityMatrix, tuple[Outcomes, str]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self.parameters, self.budget)

    def add_value(self, key: Hashable, compute: Callable[[], Value]) -> Value | None:
        with _lasting(self.device):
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
            _with_outcomes.add(self)
        return outcomes

    def keep_value_for_graphs(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        self._values_in_graphs[key] = self.values[key], compute
        return self.values[key]

    def keep_outcomes_for_graphs(
        self, table: DensityMatrix, read: Callable[[DensityMatrix], Outcomes]
    ) -> Outcomes | None:
        """None if the outcomes are less exact than this call asks."""
        outcomes, exactness = self.outcomes[table]
        if exactness not in ("float32", precision_in_force(self.device.type)):
            return None
        return self._outcomes_in_graphs.setdefault(table, (outcomes, read))[0]

    def refresh_for_graphs(self) -> None:
        """Bring what graphs read up to date with the parameters, and with it the outcomes of a table among that."""
        for key, (value, compute) in [*self._values_in_graphs.items()]:
            if not _overwrite(value, compute, self.device):
                del self._values_in_graphs[key]
                continue
            self.values[key] = value
            if isinstance(value, DensityMatrix):
                tables.forget_look_ups(value)
                for memo in [*_with_outcomes]:
                    memo._refresh_outcomes(value)
        for table in [*self._outcomes_in_graphs]:
            self._refresh_outcomes(table)

    def _refresh_outcomes(self, table: DensityMatrix) -> None:
        self.outcomes.pop(table, None)
        if table not in self._outcomes_in_graphs:
            return
        outcomes, read = self._outcomes_in_graphs[table]
        if table.device == self.device and _overwrite(outcomes, lambda: read(table), self.device):
            self.outcomes[table] = outcomes, precision_in_force(self.device.type)
            _with_outcomes.add(self)
        else:
            del self._outcomes_in_graphs[table]
