"""Starting values for the parameters that a transformers checkpoint lacks."""

import inspect
from typing import Any

import torch
from torch import nn


def _transformers_is_allocating() -> bool:
    """Whether the caller is the step of `from_pretrained` that gives empty memory to each missing parameter.

    Nothing else tells that memory from real weights, since both arrive as an assignment.
    """
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_name.startswith("_move_missing_keys_from_meta"):
        frame = frame.f_back
    return frame is not None


class Initialized(nn.Module):
    """A module whose parameters start from `reset_parameters`, also where transformers initialises the model.

    transformers builds on the meta device, and fills the empty memory only of torch's own layers. So memory that is
    known to be empty is marked with NaN here. When transformers sets `_is_hf_initialized`, after the model's own
    `_init_weights`, whatever is still NaN gets its starting value. No loaded or chosen value can be replaced.
    """

    _unfilled: tuple[str, ...] = ()
    _marked_initialized = False

    def reset_parameters(self) -> None:
        """Give every parameter its starting value."""
        raise NotImplementedError

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        replaces = self._parameters.get(name) is not None
        super().register_parameter(name, param)
        if replaces and not torch.compiler.is_compiling() and _transformers_is_allocating():
            self._mark_unfilled(name)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """A parameter that leaves the meta device, as in `to_empty`, has no values to bring along."""
        empty = [name for name, x in self._parameters.items() if x is not None and x.is_meta]
        super()._apply(*args, **kwargs)
        for name in empty:
            self._mark_unfilled(name)
        return self

    def _mark_unfilled(self, name: str) -> None:
        parameter = self._parameters[name]
        if parameter is not None and not parameter.is_meta:
            parameter.detach().fill_(torch.nan)
            self._unfilled, self._marked_initialized = (*self._unfilled, name), False

    @property
    def _is_hf_initialized(self) -> bool:
        return self._marked_initialized

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, initialized: bool) -> None:
        self._marked_initialized = initialized
        if initialized and self._unfilled:
            self._fill_unfilled()

    @torch.no_grad()
    def _fill_unfilled(self) -> None:
        own = {name: x for name, x in self._parameters.items() if x is not None}
        unfilled, self._unfilled = [name for name in own if name in self._unfilled and own[name].isnan().any()], ()
        if not unfilled:
            return
        starts = {name: nn.Parameter(torch.empty_like(x)) for name, x in own.items()}
        self._parameters.update(starts)
        try:
            self.reset_parameters()
        finally:
            self._parameters.update(own)
        for name in unfilled:
            own[name].copy_(torch.where(own[name].isnan(), starts[name], own[name]))
