"""Makes `DensityMatrix` known to torch's pytrees, to `torch.load` and to `register_buffer`."""

from collections.abc import Sequence
from typing import Any

import torch

from qlayers import _torch
from qlayers.states.density_matrix import DensityMatrix


def _nested(value: Any, kind: Any) -> Any:
    """A pytree's context must survive JSON, which has no tuples."""
    return kind([_nested(item, kind) for item in value]) if isinstance(value, (tuple, list)) else value


def _flatten(state: DensityMatrix) -> tuple[list[Any], list[Any]]:
    present = [x is not None for x in state._intact().tensors]
    return [[x for x in state.tensors if x is not None]], [["tensors"], _nested(state.signature, list), present]


def _unflatten(children: Any, context: Sequence[Any]) -> DensityMatrix:
    remaining = iter(next(iter(children)))
    return DensityMatrix(
        signature=_nested(context[1], tuple), tensors=[next(remaining) if x else None for x in context[2]]
    )


def _refuse_as_buffer(module: torch.nn.Module, name: str, buffer: object) -> None:
    """torch accepts any object with a `__torch_function__` as a buffer, and would then fail to move or load it."""
    if isinstance(buffer, DensityMatrix):
        raise TypeError(
            f"cannot register a DensityMatrix as the buffer {name!r}; register its .to_dense(), and wrap that with "
            "DensityMatrix.from_dense where it is used"
        )


torch.nn.modules.module.register_module_buffer_registration_hook(_refuse_as_buffer)
_torch.register_pytree(DensityMatrix, "qlayers.DensityMatrix", _flatten, _unflatten)
torch.serialization.add_safe_globals([DensityMatrix])
