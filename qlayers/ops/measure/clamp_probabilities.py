"""Keep probabilities in [0, 1] where plain torch has made them. The fused measurements do so themselves."""

from collections.abc import Callable

import torch
from torch import Tensor

from qlayers.backends import native
from qlayers.ops.formulas import confined
from qlayers.runtime import plan
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.library import register
from qlayers.runtime.record import Buffer, Operand, Operation
from qlayers.runtime.tensors import runs_eagerly


def formula(values: Tensor, traces: Tensor | None) -> Tensor:
    return confined(values, None if traces is None else traces.unsqueeze(-1))


CLAMP_PROBABILITIES = register(
    Operation(
        "clamp_probabilities",
        formula,
        operands={
            "values": Operand("... operators", (torch.float32,)),
            "traces": Operand("...", (torch.float32,), optional=True),
        },
        results={"result": Buffer("... operators", torch.float32)},
        backward=lambda call: [call.result_gradient, None],
    )
)


def confine(values: Tensor, size: Callable[[], Tensor | None] | None = None) -> Tensor:
    """`formulas.confined` for values `[..., G]`. `size` gives traces that broadcast to `[...]`, if they are needed."""
    if runs_eagerly(values) and native.surely_probabilities(values):
        return values
    traces = None if size is None else size()
    if traces is None and plan.counts_calls(values):  # three small kernels cost the host less than a fused call
        return confined(values)
    return run_in_any_precision(
        CLAMP_PROBABILITIES, values, None if traces is None else traces.detach().expand(values.shape[:-1])
    )
