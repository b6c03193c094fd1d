"""Which rows are picked."""

import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch
from qlayers.kernels.common.sort_padding import BLOCK, span_of_a_scan
from qlayers.kernels.common.tiles import program


@kernel
def picked_rows_fwd_kernel(picks: tl.tensor, out: tl.tensor, tokens: tl.int64, rows: tl.int64, span: tl.int64) -> None:
    """A program clears a span of rows, and then reads all the picks to mark its own."""
    first, local = program() * span, tl.arange(0, BLOCK).to(tl.int64)
    end = tl.minimum(first + span, rows)
    for start in range(first, end, BLOCK):
        tl.store(out + start + local, 0, start + local < end)
    tl.debug_barrier()
    for start in range(0, tokens, BLOCK):
        row = tl.minimum(tl.load(picks + start + local, start + local < tokens, -1), rows - 1)
        tl.store(out + row, 1, (row >= first) & (row < end))


def forward(call: Call) -> None:
    span = span_of_a_scan(call.rows)
    launch(
        picked_rows_fwd_kernel, cdiv(call.rows, span), Options(), call.picks, call.result, call.tokens, call.rows, span
    )
