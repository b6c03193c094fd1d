"""Put the kets that count first, so that padding fills whole tiles, which skip their products.

The host never learns how many count. Small products keep the kets' own order, since sorting them is a launch.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import Options, cdiv, floats, kernel, launch, limits
from qlayers.kernels.common.tiles import program

BLOCK = tl.constexpr(1024)
WORTHWHILE = 2**25  # real multiply-adds for each processor: tens of microseconds


class Order(NamedTuple):
    """The kets in sorted order. With zero slots the order is unchanged, and the same compiled kernels read it."""

    table: Tensor  # int32 in a float32 tensor: each slot's ket, how many count, each sequence's first slot, and the end
    slots: int


@triton.jit
def ket_at(order: tl.tensor, slots: tl.tensor, slot: tl.tensor) -> tl.tensor:
    ket = tl.load(order.to(tl.pointer_type(tl.int32)) + slot, slot < slots, 0)
    return tl.where(slot < slots, ket.to(tl.int64), slot)


@triton.jit
def slots_in_use(order: tl.tensor, slots: tl.tensor, kets: tl.tensor) -> tl.tensor:
    return tl.where(slots > 0, tl.load(order.to(tl.pointer_type(tl.int32)) + slots, slots > 0, 0).to(tl.int64), kets)


@triton.jit
def first_slot(order: tl.tensor, slots: tl.tensor, sequence: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    sorted_ = tl.where(slots > 0, sequence * tokens, 1) <= slots
    first = tl.load(order.to(tl.pointer_type(tl.int32)) + slots + 1 + sequence, sorted_, 0)
    return tl.where(sorted_, first.to(tl.int64), sequence * tokens)


@kernel
def sort_padding_kernel(norms: tl.tensor, order: tl.tensor, kets: tl.int64, tokens: tl.int64, span: tl.int64) -> None:
    """Kets of nonzero norm fill the slots from the front, in their order. Padding fills them from the back."""
    order = order.to(tl.pointer_type(tl.int32))
    first, local = program() * span, tl.arange(0, BLOCK)
    counts = tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, first, BLOCK):
        counts += (tl.load(norms + start + local) != 0).to(tl.int32)
    done = tl.sum(counts)
    for start in range(first, tl.minimum(first + span, kets), BLOCK):
        ket = (start + local).to(tl.int32)
        live = (tl.load(norms + ket, ket < kets, 0.0) != 0).to(tl.int32)
        before = done + tl.cumsum(live) - live
        tl.store(order + tl.where(live != 0, before, kets - 1 - (ket - before)), ket, ket < kets)
        sequence = ket // tokens.to(tl.int32)
        tl.store(order + kets + 1 + sequence, before, (ket < kets) & (sequence * tokens == ket))
        done += tl.sum(live)
    if first + span >= kets:
        tl.store(order + kets, done)
        tl.store(order + kets + 1 + kets // tokens, done)


def span_of_a_scan(count: int) -> int:
    """The entries that each program of a scan takes. Each also reads all before its own, so there are at most 64."""
    return cdiv(count, 64 * BLOCK.value) * BLOCK.value


@functools.cache
def _compile_ahead(device: torch.device) -> None:
    nothing = torch.empty(0, dtype=torch.float32, device=device)
    launch(sort_padding_kernel, 0, Options(), nothing, nothing, 0, 1, 0)


def compact(norms: Tensor, batch: int, tokens: int, work: int) -> Order:
    """The order for a product that takes so many multiply-adds for each ket."""
    kets = batch * tokens
    _compile_ahead(device := norms.device)
    if kets * work < WORTHWHILE * limits(device).processors or kets >= 2**30:
        return Order(norms, 0)
    span, table = span_of_a_scan(kets), floats(norms, kets + batch + 2)
    launch(sort_padding_kernel, cdiv(kets, span), Options(), norms, table, kets, tokens, span)
    return Order(table, kets)
