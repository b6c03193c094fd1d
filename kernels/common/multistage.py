"""Work that goes from tokens to their whole sequences and back, in one launch where the sequences are short.

A program then takes whole sequences through every stage, with a barrier between. Otherwise the same compiled kernel is
launched once for each stage. Bit i of its argument `stages` says whether to run stage i.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from qlayers.kernels.common.launch import cdiv, limits
from qlayers.kernels.common.tiles import program

_STEPS = 8  # each takes a microsecond or two, so together they cost about as much as a launch


def is_short_walk(steps: int, programs: int, device: torch.device) -> bool:
    """Whether a loop of so many steps is quicker than another launch. Many programs hide each other's latency."""
    return steps <= _STEPS * max(2 * programs // limits(device).processors, 1)


def schedule(
    by_token: tuple[bool, ...], batch: int, tokens: int, rows: int, device: torch.device
) -> list[tuple[int, int, int]]:
    """For each launch, the number of programs, the tokens that each program takes, and the bits of its stages.

    `by_token` says of each stage whether it works on single tokens or needs whole sequences. A tile has `rows` tokens.
    """
    if not all(by_token) and is_short_walk(cdiv(tokens, rows), batch, device):
        sequences = max(rows // tokens, 1)
        return [(cdiv(batch, sequences), sequences * tokens, 2 ** len(by_token) - 1)]
    return [(cdiv(batch * tokens, rows), rows, 2**i) if x else (batch, tokens, 2**i) for i, x in enumerate(by_token)]


@triton.jit
def own_tokens(span: tl.tensor, count: tl.tensor) -> Any:
    """This program's range of tokens, and its number among the extra programs that have none, or a negative one."""
    first = program() * span
    return first, tl.minimum(first + span, count), program() - tl.cdiv(count, span)
