"""Loops over time, which an exported program must run for any length."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.runtime.tensors import parts

Step = Callable[..., tuple[Tensor, Tensor]]


def _as_real(tensor: Tensor) -> Tensor:
    """Inductor takes no loop over complex tensors. torch wants one layout, and results that share no memory."""
    return (parts(tensor) if tensor.is_complex() else tensor).clone(memory_format=torch.contiguous_format)


def _restored(tensors: Sequence[Tensor], were_complex: Sequence[bool]) -> list[Tensor]:
    return [torch.view_as_complex(x.contiguous()) if was else x for x, was in zip(tensors, were_complex, strict=True)]


def _as_one_node(step: Step, tensors: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    taken, given = [x.is_complex() for x in tensors], list[bool]()

    def body(*real: Tensor) -> list[Tensor]:
        results = step(*_restored(real[: len(taken)], taken))
        given[:] = [x.is_complex() for x in results]
        return [_as_real(x) for x in results]

    state, *others = [_as_real(x) for x in tensors]
    sizes = [size for size in state.shape if not isinstance(size, int)]  # Inductor allocates the results from these
    last, results = _restored(_torch.scan(body, state, others[:count], [*others[count:], *sizes]), given)
    return last, results


def fold(
    step: Step, state: Tensor, sequences: Sequence[Tensor], shared: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """Repeat `state, result = step(state, *slices, *shared)` along the first axis, which must not be empty.

    It returns the last state and the stacked results. The step must read no other tensors, and keep the state's shape.
    """
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        tensors = [state, *sequences, *shared]
        # A program that may still be trained keeps plain steps, which torch can always differentiate.
        if _torch.exporting_to_onnx() or not (torch.is_grad_enabled() and any([x.requires_grad for x in tensors])):
            return _as_one_node(step, [x.detach() for x in tensors], len(sequences))
    found = []
    for slices in zip(*[sequence.unbind() for sequence in sequences], strict=True):
        state, result = step(state, *slices, *shared)
        found.append(result)
    return state, torch.stack(found)
