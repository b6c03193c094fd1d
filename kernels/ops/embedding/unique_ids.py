"""The distinct ids: sort them, and rank those that differ from the one before."""

import torch
import triton
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.sort_padding import BLOCK, span_of_a_scan
from qlayers.kernels.common.tiles import program
from qlayers.kernels.kets.embedding_bwd import fill_keys


@triton.jit
def _is_new(keys: tl.tensor, slot: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    before = tl.load(keys + slot - 1, (slot > 0) & (slot < tokens), -1)
    return (tl.load(keys + slot, slot < tokens, -1) != before).to(tl.int64)


@kernel
def unique_ids_fwd_kernel(
    keys: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    tokens: tl.int64,
    span: tl.int64,
) -> None:
    """Each new key is written at its rank. Each repeated key writes a −1, and those fill `rows` from the back."""
    first, local = program() * span, tl.arange(0, BLOCK).to(tl.int64)
    counts = tl.full((BLOCK,), 0, tl.int64)
    for start in range(0, first, BLOCK):
        counts += _is_new(keys, start + local, tokens)
    done = tl.sum(counts)
    for start in range(first, tl.minimum(first + span, tokens), BLOCK):
        slot = start + local
        new, inside = _is_new(keys, slot, tokens), slot < tokens
        rank = done + tl.cumsum(new) - 1
        tl.store(rows + tl.where(new != 0, rank, tokens - (slot - rank)), tl.load(keys + slot, new != 0, -1), inside)
        tl.store(places + tl.load(order + slot, inside, 0), rank, inside)
        done += tl.sum(new)
    if first + span >= tokens:
        tl.store(count, done)


def forward(call: Call) -> None:
    keys, order = fill_keys(call.ids, call.mask, None, call.tokens, torch.iinfo(torch.int64).max, call.padding).sort()
    span = span_of_a_scan(call.tokens)
    launch(
        unique_ids_fwd_kernel,
        cdiv(call.tokens, span),
        Options(),
        keys,
        order,
        call.rows,
        call.places,
        call.count,
        call.tokens,
        span,
    )
