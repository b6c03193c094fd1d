"""The base of the layers that have parameters."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from qlayers import _torch
from qlayers._torch_workarounds import install_workarounds, outside_the_trace
from qlayers.layers.memo import Memo, Value
from qlayers.states import DensityMatrix
from qlayers.states.batched import versions_of


def _filled(parameter: nn.Parameter) -> bool:
    return bool(_torch.version(parameter)) or getattr(parameter, "_is_hf_initialized", False)


class Learned(nn.Module):
    """A module whose parameters all start from `reset_parameters`, also under transformers' `from_pretrained`.

    That loader builds a model on the meta device, gives empty memory to each parameter that the checkpoint lacks, and
    fills it only for torch's own layers. It reads `_is_hf_initialized` on every module just before the model's own
    `_init_weights` may write there, which is the cue here.
    """

    _memo: Memo | None = None  # `freeze` gives it one

    def __init__(self) -> None:
        super().__init__()
        self._built_empty = torch.empty(0).is_meta
        self._marked_initialized = False

    def reset_parameters(self) -> None:
        """Give every parameter its starting value."""
        raise NotImplementedError

    def _if_frozen(self, key: Hashable, compute: Callable[[], Value]) -> Value | None:
        """A function of the parameters alone, computed once; None unless the layer is frozen."""
        if self._memo is None:
            return None
        if torch.compiler.is_compiling():
            install_workarounds()
            found = self._for_export(lambda: self._if_frozen(key, compute))
            # Inductor fails on a constant that has no axis.
            return found if all([tensor.ndim for tensor, _ in versions_of([found])]) else None
        return self._memo.value(self, key, compute)

    def _for_export(self, look_up: Callable[[], Value | None]) -> Value | None:
        """Ask the memo with the real parameters, so that the answer is a constant of the exported program.

        torch.compile gets none: its graph must follow a change of the parameters.
        """
        if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
            return None
        held: list[dict[str, Any]] = [self._parameters, self._buffers]
        traced = [dict(tensors) for tensors in held]
        real = [{name: _torch.real_behind(x) for name, x in tensors.items()} for tensors in held]
        if not all([isinstance(x, nn.Parameter) for x in real[0].values()]):
            return None
        try:
            for tensors, others in zip(held, real, strict=True):
                tensors.update(others)
            return outside_the_trace(look_up)
        finally:
            for tensors, others in zip(held, traced, strict=True):
                tensors.update(others)

    def _once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        found = self._if_frozen(key, compute)
        return compute() if found is None else found

    def _outcomes(self, state: object, count: int, read: Callable[[DensityMatrix], Tensor]) -> Tensor | None:
        """If both are frozen, what `read` gives for each row of the table that the state pools."""
        memo = self._memo
        if memo is None or not isinstance(state, DensityMatrix) or (table := state._intact()._table) is None:
            return None
        if torch.compiler.is_compiling():
            return self._for_export(lambda: memo.outcomes(self, table, count, read))
        return memo.outcomes(self, table, count, read)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self._memo is not None:
            self._memo.contents = None  # frees the old device's memory at once
        return super()._apply(*args, **kwargs)

    @property
    def _is_hf_initialized(self) -> bool:
        self._reset_unwritten()
        return self._marked_initialized

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, initialized: bool) -> None:
        self._marked_initialized = initialized

    def _reset_unwritten(self) -> None:
        """Once they have memory, reset the parameters that the checkpoint has not filled."""
        own = dict(self.named_parameters(recurse=False))
        if not self._built_empty or any(x.is_meta for x in own.values()):
            return
        self._built_empty = False
        filled = {name: x for name, x in own.items() if _filled(x)}
        if len(filled) == len(own):
            return
        for name, parameter in filled.items():
            setattr(self, name, nn.Parameter(torch.empty_like(parameter)))
        try:
            self.reset_parameters()
        finally:
            for name, parameter in filled.items():
                setattr(self, name, parameter)
