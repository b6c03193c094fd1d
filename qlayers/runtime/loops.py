"""Loops over time, which an exported program must run for any length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch

Step = Callable[..., tuple[Tensor, Tensor]]


def fold(step: Step, state: Tensor, sequences: Sequence[Tensor], shared: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
    """Repeat `state, result = step(state, *slices, *shared)` along the first axis, which must not be empty.

    It returns the last state and the stacked results. The step must read no other tensors, and keep the state's shape.
    """
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():

        def body(*tensors: Tensor) -> list[Any]:  # torch wants results of one layout, that share no memory
            return [x.clone(memory_format=torch.contiguous_format) for x in step(*tensors)]

        last, results = _torch.scan(body, state.clone(memory_format=torch.contiguous_format), sequences, shared)
        return last, results
    found = []
    for slices in zip(*[sequence.unbind() for sequence in sequences], strict=True):
        state, result = step(state, *slices, *shared)
        found.append(result)
    return state, torch.stack(found)
