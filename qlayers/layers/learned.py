"""The base of the layers that have parameters."""

import torch
from torch import nn

from qlayers import _torch


def _filled(parameter: nn.Parameter) -> bool:
    return bool(_torch.version(parameter)) or getattr(parameter, "_is_hf_initialized", False)


class Learned(nn.Module):
    """A module whose parameters all start from `reset_parameters`, also under transformers' `from_pretrained`.

    That loader builds a model on the meta device, gives empty memory to each parameter that the checkpoint lacks, and
    fills it only for torch's own layers. It reads `_is_hf_initialized` on every module just before the model's own
    `_init_weights` may write there, which is the cue here.
    """

    def __init__(self) -> None:
        super().__init__()
        self._built_empty = torch.empty(0).is_meta
        self._marked_initialized = False

    def reset_parameters(self) -> None:
        """Give every parameter its starting value."""
        raise NotImplementedError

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
