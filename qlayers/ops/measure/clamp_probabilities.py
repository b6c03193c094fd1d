"""Move what rounding has left just outside [0, 1] onto that range, then scale. The gradient passes through the move.

`bounds` says what is known of the values: "true" that they lie in [0, 1], "positive" that they are not negative, and
"any" nothing. Otherwise a value is moved only if rounding explains it. Above one that is a fixed margin. Below zero it
is a share of the value's own terms, Σ_i ρ_ii A_ii, so a large value elsewhere never hides a negative one.

Row i of `states` and of `observables` holds that matrix's entry (i, i) at the column i · (width // dim), so they may be
diagonals, real matrices or the parts of complex ones. With `rounded`, the entries of both carry the rounding of
numbers as large as their traces, up to one, as those of any computed state do.
"""

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops import operands
from qlayers.ops.tensor.einsum import EINSUM
from qlayers.runtime.precision import rounding_of
from qlayers.runtime.record import Buffer, Operand, Operation, name_of, register
from qlayers.runtime.sizes import at_least_one
from qlayers.runtime.stages import Slot, emit


def _diagonals(matrices: Tensor) -> Tensor:
    (dim, width), flat = matrices.shape[-2:], matrices.detach().flatten(-2)
    return flat[..., torch.arange(dim, device=flat.device) * (width + width // at_least_one(dim))]


def clamp_probabilities(
    values: Tensor, states: Tensor | None, observables: Tensor | None, bounds: str, rounded: bool, scale: float
) -> Tensor:
    plain, rounding = values.detach(), rounding_of(values)
    excess = plain.clamp(0, 1) - plain
    if bounds != "true":
        moves = excess >= -4 * rounding
        if bounds == "any":
            terms = plain.new_zeros(())
            if states is not None:
                left = _diagonals(states)
                right = left.new_ones(1, left.shape[-1]) if observables is None else _diagonals(observables)
                terms = (left @ right.mT).clamp_min(0)
                if rounded:
                    terms = terms + left.sum(-1, True).clamp(0, 1) * right.sum(-1).clamp(0, 1)
            moves = moves & (excess <= rounding * terms)
        excess = torch.where(moves, excess, 0)
    return values + excess if scale == 1 else (values + excess) * scale


def _adjoint(call: Call) -> list[Slot | None]:
    gradient = call.result_gradient.flatten()
    if call.scale != 1:
        gradient = emit(EINSUM, gradient, None, "a->a", gradient.shape, call.scale, name_of(gradient.dtype))
    return [gradient, None, None]


CLAMP_PROBABILITIES = register(
    Operation(
        "clamp_probabilities",
        clamp_probabilities,
        operands={
            "values": Operand("... operators", (torch.float32,)),
            "states": Operand("... dim columns", (torch.float32,), optional=True, draw=operands.positive),
            "observables": Operand("operators dim features", (torch.float32,), optional=True, draw=operands.positive),
        },
        options={"bounds": ("any", "positive", "true"), "rounded": (False, True), "scale": (1.0, 3.0)},
        results={"result": Buffer("... operators", torch.float32)},
        adjoint=_adjoint,
        in_place=True,
        tiled_by=(),
    )
)
