"""The picks of sets that start at offsets, laid out in rows of one length. Any offset is safe to read."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.tiles import program
from qlayers.kernels.kets.mixture_weights import extent
from qlayers.kernels.pool.pool import owners_of

_BLOCK = tl.constexpr(512)


@kernel
def cut_segments_prologue_kernel(
    offsets: tl.tensor, firsts: tl.tensor, sets: tl.int64, tokens: tl.int64, length: tl.int64
) -> None:
    """One program finds the first row of every set."""
    done = tl.full((), 0, tl.int64)
    for start in range(0, sets, _BLOCK):
        index = start + tl.arange(0, _BLOCK).to(tl.int64)
        first, end = extent(offsets, index, index < sets, sets, tokens)
        rows = tl.maximum(tl.cdiv(end - first, length), 1)
        tl.store(firsts + index, done + tl.cumsum(rows) - rows, index < sets)
        done += tl.sum(rows)


@kernel
def cut_segments_fwd_kernel(
    picks: tl.tensor,
    offsets: tl.tensor,
    firsts: tl.tensor,
    out: tl.tensor,
    owners: tl.tensor,
    pieces: tl.int64,
    sets: tl.int64,
    tokens: tl.int64,
    length: tl.int64,
) -> None:
    index = program() * _BLOCK + tl.arange(0, _BLOCK)
    piece, step = index // length, index % length
    inside, owner = piece < pieces, owners_of(firsts, piece, sets, 0)
    first, end = extent(offsets, owner, inside, sets, tokens)
    token = first + (piece - tl.load(firsts + owner)) * length + step
    tl.store(out + index, tl.load(picks + token, inside & (token < end), -1), inside)
    tl.store(owners + piece, owner, inside & (step == 0))


def forward(call: Call) -> None:
    sizes = call.batch, call.tokens, call.length
    launch(cut_segments_prologue_kernel, 1, Options(), call.offsets, call.firsts, *sizes)
    tensors = call.picks, call.offsets, call.firsts, call.result, call.owners
    programs = cdiv(call.pieces * call.length, _BLOCK.value)
    launch(cut_segments_fwd_kernel, programs, Options(), *tensors, call.pieces, *sizes)
