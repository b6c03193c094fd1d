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

_STEPS = 8  # of a microsecond or two, so about what another launch costs the host


def is_short_walk(steps: int, programs: int, device: torch.device) -> bool:
    """The more programs a processor has to switch between, the further each may walk."""
    return steps <= _STEPS * max(2 * programs // limits(device).processors, 1)


def schedule(
    by_token: tuple[bool, ...], batch: int, tokens: int, rows: int, device: torch.device
) -> list[tuple[int, int, int]]:
    """The programs, the tokens of each, and the stages, for every launch of a kernel whose tile has so many rows."""
    if not all(by_token) and is_short_walk(cdiv(tokens, rows), batch, device):
        sequences = max(rows // tokens, 1)
        return [(cdiv(batch, sequences), sequences * tokens, 2 ** len(by_token) - 1)]
    return [(cdiv(batch * tokens, rows), rows, 2**i) if x else (batch, tokens, 2**i) for i, x in enumerate(by_token)]


@triton.jit
def own_tokens(span: tl.tensor, count: tl.tensor) -> Any:
    """This program's first token and the end of its tokens, and its number among the programs that come after all."""
    first = program() * span
    return first, tl.minimum(first + span, count), program() - tl.cdiv(count, span)
