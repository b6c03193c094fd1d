"""Loops over time, which an exported program must run for any length."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qlayers import _torch

Step = Callable[..., tuple[Tensor, Tensor]]


def _as_one_node(step: Step, tensors: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    def own(tensor: Tensor) -> Tensor:  # torch wants a state of one layout, and results that share no memory
        return tensor.clone(memory_format=torch.contiguous_format)

    last, results = _torch.scan(
        lambda *given: [own(x) for x in step(*given)], own(tensors[0]), tensors[1 : 1 + count], tensors[1 + count :]
    )
    return last, results


def fold(
    step: Step, state: Tensor, sequences: Sequence[Tensor], shared: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """Repeat `state, result = step(state, *slices, *shared)` along the first axis, which must not be empty.

    It returns the last state and the stacked results. The step must read no other tensors, and keep the state's shape.
    """
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        tensors = [state, *sequences, *shared]
        # torch cannot differentiate its loop through complex values.
        if _torch.exporting_to_onnx() or not (torch.is_grad_enabled() and any([x.requires_grad for x in tensors])):
            return _as_one_node(step, [x.detach() for x in tensors], len(sequences))
    found = []
    for slices in zip(*[sequence.unbind() for sequence in sequences], strict=True):
        state, result = step(state, *slices, *shared)
        found.append(result)
    return state, torch.stack(found)
