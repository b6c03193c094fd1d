"""The `length` columns of each row from `start` on, with zeros where there are none: a slice, or a padding.

With `pads`, the row itself begins at `start` of the result.
"""

from torch import Tensor
from torch.nn.functional import pad

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operand, Operation, register
from qlayers.runtime.stages import emit


def shift(values: Tensor, start: int, length: int, pads: bool) -> Tensor:
    before = start if pads else -start
    return pad(values, (before, length - before - values.shape[-1]))


SHIFT: Operation = register(
    Operation(
        "shift",
        shift,
        operands={"values": Operand("... features", operands.KETS)},
        options={"start": (2,), "length": (9,), "pads": (False, True)},
        results={"result": Buffer("... length", operands.like_first)},
        adjoint=lambda call: [emit(SHIFT, call.result_gradient, call.start, call.features, not call.pads)],
        follows_precision=False,
        tiled_by=(),
    )
)
