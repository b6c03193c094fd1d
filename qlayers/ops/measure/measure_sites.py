import torch

from qlayers.ops import operands
from qlayers.ops.formulas import unit
from qlayers.runtime.record import Operand, Operation, register
from qlayers.runtime.tensors import squared_modulus


def f(kets, vectors, log, scaled):
    p = (
        (
            squared_modulus(torch.einsum("...sd,gsd->...gs", unit(kets), unit(vectors).conj()))
            * (kets.shape[-1] if scaled else 1)
        )
        .log()
        .sum(-1)
    )
    return p if log else p.exp()


MEASURE_SITES = register(
    Operation(
        "measure_sites",
        f,
        operands={
            "kets": Operand("... sites dim", operands.KETS),
            "vectors": Operand("operators sites dim", operands.KETS, like="kets"),
        },
        options={"log": (False, True), "scaled": (False, True)},
        results=operands.PROBABILITIES,
    )
)
