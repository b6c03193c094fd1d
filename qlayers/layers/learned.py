"""The base of the layers that have parameters."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qlayers import _torch
from qlayers._torch_workarounds import install_workarounds, outside_the_trace
from qlayers.backends import graphs
from qlayers.layers.initialization import Initialized
from qlayers.layers.memo import Budget, Memo, Value
from qlayers.layers.read_only import ReadOnly
from qlayers.planning.chain.bases import Outcomes
from qlayers.states import DensityMatrix
from qlayers.states.aliasing import versions_of


class Learned(Initialized):
    """A layer that, once it is frozen, computes only once what depends on its parameters alone."""

    _memo: Memo | None = None  # `freeze` gives it one
    _parameter_names: tuple[str, ...] = ()  # all that it ever had, since a user may put something else in their place

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name not in self._parameter_names:
            self._parameter_names += (name,)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch would register the module as a child, which the property then hides from every call.
        if isinstance(value, nn.Module) and isinstance(getattr(type(self), name, None), property):
            raise AttributeError(self._refusal_to_replace(name))
        super().__setattr__(name, value)

    def _refusal_to_replace(self, name: str) -> str:
        return (
            f"{type(self).__name__}.{name} is computed from the parameters, so no module can replace it; to change "
            "how a parameter is made, use torch.nn.utils.parametrize.register_parametrization"
        )

    def _start_memo(self, budget: Budget) -> None:
        parameters: dict[str, Any] = self._parameters
        held = tuple([(name, x) for name, x in parameters.items() if type(x) is ReadOnly])
        self._memo = Memo(held, budget, self._memo) if held else None

    def _valid_memo(self) -> Memo | None:
        """None unless the layer is frozen, still holds its snapshot, and is not being traced or transformed."""
        memo = self._memo
        if memo is None or _torch.is_watched():
            return None
        parameters = self._parameters
        for name, parameter in memo.parameters:
            if parameters.get(name) is not parameter:  # as after an assignment, or inside `functional_call`
                return None
        return memo

    def _reads_only_its_snapshot(self, memo: Memo) -> bool:
        """False where a parent, pruning or a parametrisation supplies a tensor, which must be read in every call."""
        held = dict(memo.parameters)
        return all([name in held or getattr(self, name, None) is None for name in self._parameter_names])

    def _if_frozen(self, key: Hashable, compute: Callable[[], Value]) -> Value | None:
        """A function of the parameters alone, computed once; None unless the layer is frozen.

        Every call gets the same object, so pass it through `_for_caller` before a user can change it.
        """
        if self._memo is None:
            return None
        if (memo := self._valid_memo()) is None:
            found = self._for_export(lambda: self._if_frozen(key, compute)) if is_compiling() else None
            # Inductor fails on a constant that has no axis.
            return found if found is None or all([tensor.ndim for tensor, _ in versions_of([found])]) else None
        found = memo.values.get(key)
        if graphs.is_capturing(memo.device):
            return None if found is None else memo.keep_value_for_graphs(key, compute)
        return memo.add_value(key, compute) if found is None and self._reads_only_its_snapshot(memo) else found

    def _once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        found = self._if_frozen(key, compute)
        return compute() if found is None else found

    def _for_caller(self, value: Tensor) -> Tensor:
        """A value of `_once` that leaves the layer. A frozen layer gives a copy."""
        return value if self._memo is None else value.clone()

    def _outcomes(self, state: Any, count: int, read: Callable[[DensityMatrix], Outcomes]) -> Outcomes | None:
        """If both are frozen, what `read` gives for the table whose rows the state pools."""
        if type(state) is not DensityMatrix or (table := state._table) is None:
            return None
        if (memo := self._valid_memo()) is None:
            tracing = self._memo is not None and is_compiling()
            return self._for_export(lambda: self._outcomes(state, count, read)) if tracing else None
        found = memo.outcomes.get(table)
        if graphs.is_capturing(memo.device):
            return None if found is None else memo.keep_outcomes_for_graphs(table, read)
        if found is not None and found[1] == "float32":
            return found[0]
        return memo.add_outcomes(table, count, read) if self._reads_only_its_snapshot(memo) else None

    def _for_export(self, look_up: Callable[[], Value | None]) -> Value | None:
        """Ask the memo with the real parameters, so that the answer is a constant of the exported program.

        torch.compile gets none: its graph must follow `load_state_dict`.
        """
        install_workarounds()
        if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
            return None
        held: list[dict[str, Any]] = [self._parameters, self._buffers]
        traced = [dict(tensors) for tensors in held]
        try:
            for tensors in held:
                tensors.update({name: _torch.real_behind(x) for name, x in tensors.items()})
            if any([x is not None and self._parameters[name] is None for name, x in traced[0].items()]):
                return None
            return outside_the_trace(look_up)
        finally:
            for tensors, others in zip(held, traced, strict=True):
                tensors.update(others)
