"""A change of precision."""

import torch

from qlayers.ops import operands
from qlayers.runtime.record import Buffer, Operand, Operation, name_of, register
from qlayers.runtime.stages import emit

CAST: Operation = register(
    Operation(
        "cast",
        lambda values, dtype: values.to(getattr(torch, dtype), copy=True),
        operands={"values": Operand("...", operands.AMPLITUDES)},
        options={"dtype": ("float32",)},
        results={"result": Buffer("...", "dtype")},
        adjoint=lambda call: [emit(CAST, call.result_gradient, name_of(call.values.dtype))],
        follows_precision=False,
    )
)
