"""Every h_t = Σ_k K_k h_{t−1} K_k† + ρ_t of a sequence. The states are packed, as Re + Im.

Real operators act on real states. Only the symmetric parts of `start` and `inputs` are then read.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.ops.linalg.convert_hermitian import pack, unpack
from qlayers.ops.operands import padded
from qlayers.runtime.loops import fold
from qlayers.runtime.record import Buffer, Operand, Operation, Sizes, Work, register
from qlayers.runtime.tensors import certain, hermitian_part


def step(state: Tensor, wide: Tensor) -> Tensor:
    """Σ_k K_k ρ K_k†, for operators that lie side by side, `[..., D, K, D]`."""
    dim, count, _ = wide.shape[-3:]
    half = wide.flatten(-3, -2) @ state
    return half.reshape(*half.shape[:-2], dim, count * dim) @ wide.flatten(-2).mH


def unpacked(packed: Tensor, kraus: Tensor) -> Tensor:
    """The states in the field of the operators."""
    return unpack(packed) if kraus.is_complex() else hermitian_part(packed)


def repacked(states: Tensor) -> Tensor:
    return pack(states) if states.is_complex() else hermitian_part(states)


def _advance(state: Tensor, new: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    state = step(state, wide) + new
    return state, state


def _advance_or_stay(state: Tensor, new: Tensor, counts: Tensor, wide: Tensor) -> tuple[Tensor, Tensor]:
    state = torch.where(counts[..., None, None], step(state, wide) + new, state)
    return state, state


def scan(start: Tensor, kraus: Tensor, inputs: Tensor, mask: Tensor | None) -> Tensor:
    if certain(inputs.shape[-3] == 0):
        return inputs + start.unsqueeze(-3)
    news, wide = unpacked(inputs, kraus).movedim(-3, 0), kraus.transpose(0, 1).contiguous()
    advance, sequences = (_advance, [news]) if mask is None else (_advance_or_stay, [news, mask.movedim(-1, 0)])
    return repacked(fold(advance, unpacked(start, kraus), sequences, [wide])[1].movedim(0, -3))


def work(batch: int, tokens: int, dim: int, branches: int, real: bool = False) -> Work:
    """Six real products forward and ten backward, a third of which stands for one pass, as in the other records.

    Real operators take two and three, of which one each way fills only a triangle.
    """
    steps, products, entries = batch * tokens, 4.5 if real else 16, branches * dim * dim
    return Work(products / 3 * steps * entries * padded(dim), steps * dim * dim, entries, steps)


def _state(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    factors = torch.randn(shape, dtype=torch.complex64, generator=generator)
    return (pack(factors @ factors.mH) / max(shape[-1], 1) ** 2).to(dtype)


def fading(shape: Sequence[int], dtype: torch.dtype, sizes: Sizes, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, dtype=dtype, generator=generator) * 0.9 * max(shape[-3] * shape[-1], 1) ** -0.5


START = Operand("... dim dim", (torch.float32,), draw=_state)
CHANNEL_SCAN = register(
    Operation(
        "channel_scan",
        scan,
        operands={
            "start": START,
            "kraus": Operand("branches dim dim", operands.KETS, draw=fading),
            "inputs": Operand("... tokens dim dim", (torch.float32,)),
            "mask": operands.mask("... tokens"),
        },
        results={"result": Buffer("... tokens dim dim", torch.float32, for_backward=True)},
        work=work,
        follows_precision=False,
    )
)
