"""`torch.export` for AOTInductor. Its public name is `qlayers.serving.export`."""

from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from qlayers.export.lowering import lower
from qlayers.runtime.dispatch import use_backend


def export(module: nn.Module, *args: Any, **kwargs: Any) -> ExportedProgram:
    """`torch.export.export` for inference: the program holds only torch's operators, on real parts where it can.

    AOTInductor fuses those, whereas it calls complex operators one by one, and fails on some. What follows from complex
    parameters alone is computed here, once.

    Example:
        >>> import qlayers as ql
        >>> layer, kets = ql.Measurement(4, 3), torch.randn(2, 4)
        >>> torch.allclose(export(layer, (kets,)).module()(kets), layer(kets))
        True
    """
    with use_backend("reference"):
        program = torch.export.export(module, *args, **kwargs).run_decompositions()
    # The rewriting keeps values but not strides, on which `as_strided` depends.
    if any([node.target is torch.ops.aten.as_strided.default for node in program.graph.nodes]):
        return program
    return lower(program, None)
