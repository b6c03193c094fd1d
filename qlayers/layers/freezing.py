"""Nets for inference."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from qlayers.layers.learned import Learned
from qlayers.layers.memo import Budget, Memo, watch
from qlayers.runtime import checks

Module = TypeVar("Module", bound=nn.Module)


class _CopyingResults(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` take the results that a module holds, such as a pruned weight, which torch refuses."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def freeze(module: Module, *, max_bytes: int = 2**30) -> Module:
    """Copy any module for inference. The copy gives the outputs of `module.eval()`, and its parameters do not learn.

    Its layers compute once what depends only on their parameters: kets, unitaries, channels and effects. Where words
    are mixed and then measured, each word's outcomes become one row of a table `[V, G]`, which a call only pools. All
    of this is made on first use, and again after any change of a parameter. The state dict is the original's.
    `torch.export` and `torch.onnx.export` store these tables in the program; `torch.compile` reads the parameters.

    Args:
        module: it is left as it is.
        max_bytes: the most that the tables of outcomes may take together. Words whose table does not fit are measured.

    Example:
        >>> import qlayers as ql
        >>> net = nn.Sequential(ql.ComplexEmbeddingMixture(100, 8), ql.Measurement(8, 20))
        >>> ids = torch.randint(100, (4, 10))
        >>> torch.allclose(freeze(net)(ids), net(ids))
        True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    budget = Budget(checks.size("max_bytes", max_bytes))
    with torch.inference_mode(False), _CopyingResults():  # so that changes of the parameters are counted
        frozen = copy.deepcopy(module).eval().requires_grad_(False)
    for layer in frozen.modules():
        if isinstance(layer, Learned):
            layer._memo = Memo(budget)
            watch(layer.parameters(recurse=False))
    return frozen
