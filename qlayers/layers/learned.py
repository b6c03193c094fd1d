"""The base of the layers that have parameters."""

import torch
from torch import nn


def _filled(parameter: nn.Parameter) -> bool:
    # A tensor made in inference mode keeps no count of writes.
    written = not parameter.is_inference() and parameter._version > 0
    return written or getattr(parameter, "_is_hf_initialized", False)


class Learned(nn.Module):
    """A module whose parameters all start from `reset_parameters`, also under transformers' `from_pretrained`.

    That loader builds a model on the meta device, gives empty memory to each parameter that the checkpoint lacks, and
    fills it only for torch's own layers. Then it sets `_is_hf_initialized` on every module, which is the cue here.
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
        return self._marked_initialized

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, initialized: bool) -> None:
        if initialized and self._built_empty:
            self._reset_unwritten()
        self._marked_initialized = initialized

    def _reset_unwritten(self) -> None:
        """Reset the parameters that neither the checkpoint nor the model's own `_init_weights` has filled."""
        own = dict(self.named_parameters(recurse=False))
        filled = {name: x for name, x in own.items() if _filled(x)}
        if len(filled) == len(own):
            return
        self._parameters.update({name: nn.Parameter(torch.empty_like(x)) for name, x in filled.items()})
        try:
            self.reset_parameters()
        finally:
            self._parameters.update(filled)
