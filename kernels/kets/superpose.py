"""unit(Σ_l c_l · unit(ket_l)) in one pass over the tokens.

Each sequence is cut into a few spans, enough to fill the device. One row of a tile walks one span and keeps its sum in
registers; the spans are then added in order and normalised, by a second kernel if there are several. Softmax
weights are taken online, as in attention.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.keywords import launch_by_name
from qlayers.kernels.common.launch import Options, cdiv, floats, kernel, launch, limits, row_tile
from qlayers.kernels.common.multistage import is_short_walk, own_tokens, schedule
from qlayers.kernels.common.numerics import LOWEST, add_squares, cos_and_sin, lifted, no_squares, reciprocal, root
from qlayers.kernels.common.tiles import (
    alternate_columns,
    load,
    locate,
    only_if,
    program,
    squares_of_rows,
    store,
    there_and_back,
)
from qlayers.kernels.kets.mixture_weights import sweep
from qlayers.kernels.kets.normalize_bwd import KetTile, normalize_backward_tile
from qlayers.kernels.kets.normalize_fwd import measure_norms
from qlayers.kernels.kets.table_rows import Table


@kernel
def superpose_fwd_kernel(
    state: tl.tensor,
    phase: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    mask: tl.tensor,
    norms: tl.tensor,
    sums: tl.tensor,
    softmax: tl.tensor,
    lengths: tl.tensor,
    lanes: tl.int64,
    spans: tl.int64,
    span: tl.int64,
    tokens: tl.int64,
    table_rows: tl.int64,
    padding: tl.int64,
    dim: tl.tensor,
    SHORTEST: tl.constexpr,
    COMPLEX: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A ket that is `WIDE`r than a tile is shared among programs, which find its norm already measured."""
    blocks = tl.cdiv(dim, BLOCK) if WIDE else 1
    lane = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    first = lane % spans * span
    count = tl.where(lane < lanes, tokens - first, 0)
    first += lane // spans * tokens
    sum_x = tl.full((ROWS, 2 * BLOCK if COMPLEX else BLOCK), 0, tl.float32)
    sum_y = tl.full((ROWS, BLOCK), 0, tl.float32)
    top = tl.full((ROWS,), LOWEST, tl.float32)
    total = tl.full((ROWS,), 0, tl.float32)
    for step in tl.range(span, num_stages=3):
        token = first + step
        row, live = locate(ids, mask, token, step < count, table_rows, padding)
        if COMPLEX:
            x = load(state, row, live, 2 * start, 2 * dim, 2 * BLOCK)
        else:
            x = load(state, row, live, start, dim, BLOCK)
        if phase is not None:
            angle = load(phase, row, live, start, dim, BLOCK)
        if weights is not None:
            weight = tl.load(weights + token, live, 0.0)
        if WIDE:
            norm = tl.load(norms + token, live, 0.0)
            if ids is not None:  # padding was measured like any other row, and no program reads that norm
                tl.store(norms + token, 0.0, only_if((step < count) & (row == padding), start == 0))
            if SHORTEST > 0:
                exponent, squares = squares_of_rows(state, row, live & (norm == SHORTEST), dim, BLOCK)
        else:
            exponent, squares = no_squares(ROWS)
            exponent, squares = add_squares(exponent, squares, x)
            norm = root(exponent, squares, SHORTEST)
            tl.store(norms + token, norm, step < count)
        if SHORTEST > 0:
            x = lifted(x, exponent, squares, SHORTEST)
        x *= reciprocal(norm)[:, None]
        if softmax is not None:
            new_top = tl.where(norm == 0, top, tl.maximum(top, norm))
            decay = tl.exp(top - new_top)
            weight = tl.where(norm == 0, 0.0, tl.exp(norm - new_top))
            top, total = new_top, total * decay + weight
            sum_x, sum_y = sum_x * decay[:, None], sum_y * decay[:, None]
        if weights is not None or softmax is not None:
            x *= tl.where(norm == 0, 0.0, weight)[:, None]
        if phase is None:
            sum_x += x
        else:
            cos, sin = cos_and_sin(angle)
            sum_x, sum_y = sum_x + x * cos, sum_y + x * sin
    store(sums, lane, lane < lanes, 2 * start, 2 * dim, sum_x if COMPLEX else alternate_columns(sum_x, sum_y))
    if softmax is not None:
        tl.store(softmax + 2 * lane, top, tl.where(start == 0, lane, lanes) < lanes)
        tl.store(softmax + 2 * lane + 1, total, tl.where(start == 0, lane, lanes) < lanes)
    if not WIDE:  # noqa: SIM102 (decided when compiling, unlike the next)
        if spans == 1:
            tl.debug_barrier()
            _join(sums, softmax, sums, lengths, lanes, 1, dim, ROWS, BLOCK)


@triton.jit
def _shares(softmax: tl.tensor, first: tl.tensor, live: tl.tensor, spans: tl.tensor) -> Any:
    top = tl.full(first.shape, LOWEST, tl.float32)
    total = tl.full(first.shape, 0, tl.float32)
    for span in range(spans):
        own_top = tl.load(softmax + 2 * (first + span), live, 0.0)
        own_total = tl.load(softmax + 2 * (first + span) + 1, live, 0.0)
        new_top = tl.maximum(top, own_top)
        top, total = new_top, total * tl.exp(top - new_top) + own_total * tl.exp(own_top - new_top)
    return top, reciprocal(total)


@triton.jit
def _join(
    sums: tl.tensor,
    softmax: tl.tensor,
    result: tl.tensor,
    lengths: tl.tensor,
    batch: tl.tensor,
    spans: tl.tensor,
    dim: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program() * ROWS + tl.arange(0, ROWS)
    live = row < batch
    if softmax is not None:
        top, share = _shares(softmax, row * spans, live, spans)
    blocks = tl.cdiv(dim, BLOCK)
    exponent, squares = no_squares(ROWS)
    for step in range(2 * blocks - 1):
        start = there_and_back(step, blocks, 2 * BLOCK)
        total = tl.full((ROWS, 2 * BLOCK), 0, tl.float32)
        for span in range(spans):
            part = load(sums, row * spans + span, live, start, 2 * dim, 2 * BLOCK)
            if softmax is not None:
                part *= (tl.exp(tl.load(softmax + 2 * (row * spans + span), live, 0.0) - top) * share)[:, None]
            total += part
        if step < blocks:
            exponent, squares = add_squares(exponent, squares, total)
        if step >= blocks - 1:
            tl.debug_barrier()  # `result` may be `sums`
            store(result, row, live, start, 2 * dim, total * reciprocal(root(exponent, squares))[:, None])
    tl.store(lengths + row, root(exponent, squares), live)


@kernel
def superpose_fwd_epilogue_kernel(
    sums: tl.tensor,
    softmax: tl.tensor,
    result: tl.tensor,
    lengths: tl.tensor,
    batch: tl.int64,
    spans: tl.int64,
    dim: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    _join(sums, softmax, result, lengths, batch, spans, dim, ROWS, BLOCK)


@kernel
def superpose_bwd_kernel(
    state: tl.tensor,
    phase: tl.tensor,
    ids: tl.tensor,
    mask: tl.tensor,
    norms: tl.tensor,
    result: tl.tensor,
    lengths: tl.tensor,
    upstream: tl.tensor,
    incoming: tl.tensor,
    coefficients: tl.tensor,
    dots: tl.tensor,
    out_state: tl.tensor,
    out_phase: tl.tensor,
    batch: tl.int64,
    tokens: tl.int64,
    span: tl.int64,
    stages: tl.int64,
    dim: tl.tensor,
    SUMS: tl.constexpr,
    TOKENS: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """The first stage undoes the normalising of each sum, and the second that of each token."""
    first, end, _ = own_tokens(span, batch * tokens)
    if stages & 1:
        normalize_backward_tile(result, lengths, upstream, incoming, first // tokens, end // tokens, dim, SUMS, "unit")
        if MODE == "softmax":
            sweep(norms, None, coefficients, first // tokens, end // tokens, batch, tokens, "norm")
    tl.debug_barrier()
    if stages & 2:
        for top in range(first, end, TOKENS.rows):
            normalize_backward_tile(
                state,
                norms,
                incoming,
                out_state,
                top,
                end,
                dim,
                TOKENS,
                MODE,
                count=tokens,
                phase=phase,
                out_phase=out_phase,
                ids=ids,
                mask=mask,
                coefficients=coefficients,
                dots=dots,
            )


def superpose(call: Call, table: Table) -> None:
    """Fill the result, each token's norm, and the length of each sum."""
    state, mask, norms, result = call.amplitude, call.mask, call.norms, call.result
    batch, tokens, dim, (ids, table_rows, padding, floor) = call.batch, call.tokens, call.dim, table
    rows, block, options = row_tile(dim)
    blocks = cdiv(dim, block)
    if blocks > 1:
        measure_norms(state, ids, mask, norms, batch * tokens, table_rows, dim, floor)
    programs, device = cdiv(batch, rows) * blocks, state.device
    wanted = 1 if is_short_walk(tokens, programs, device) else cdiv(16 * limits(device).processors, programs)
    span = cdiv(tokens, max(min(wanted, math.isqrt(tokens), tokens // 8), 1))
    spans = cdiv(tokens, span)
    lanes = batch * spans
    sums = result if spans == 1 else floats(state, lanes, 2 * dim)
    softmax = floats(state, lanes, 2) if call.weighting == "norm" else None
    new = launch_by_name(
        superpose_fwd_kernel,
        cdiv(lanes, rows) * blocks,
        # Half the warps halve the work of the sums over a row. A fused multiply-add would leave a residue of tokens
        # that cancel, and normalising would blow it up.
        Options(options.num_warps // 2, enable_fp_fusion=False),
        state=state,
        phase=call.phase,
        ids=ids,
        weights=call.weights,
        mask=mask,
        norms=norms,
        sums=sums,
        softmax=softmax,
        lengths=call.lengths,
        lanes=lanes,
        spans=spans,
        span=span,
        tokens=tokens,
        table_rows=table_rows,
        padding=padding,
        dim=dim,
        SHORTEST=floor,
        COMPLEX=state.is_complex(),
        WIDE=blocks > 1,
        ROWS=rows,
        BLOCK=block,
    )
    if new or spans * blocks > 1:
        arguments = sums, softmax, result, call.lengths, batch, spans, dim, rows, block
        launch(superpose_fwd_epilogue_kernel, cdiv(batch, rows) if spans * blocks > 1 else 0, options, *arguments)


def superpose_backward(
    call: Call, table: Table, out_state: Tensor | None, out_phase: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Fill the gradient of the weights, and those of the tokens that are given.

    Return the gradient of each sum before it was scaled to length one, and what its tokens were multiplied by.
    """
    state, batch, tokens, dim, dots = call.amplitude, call.batch, call.tokens, call.dim, call.weights_gradient
    incoming = floats(state, batch, 2 * dim)
    mode, coefficients = (
        ("softmax", floats(state, batch, tokens)) if call.weighting == "norm" else ("shared", call.weights)
    )
    rows, block, options = row_tile(dim, fused=False)
    if block == 1024 and dim % 16 == 0 and limits(state.device).hopper:
        options = options._replace(maxnreg=96)  # with one row to a program, more programs then share a processor
    by_token = (False,) if dots is None and out_state is None and out_phase is None else (False, True)
    for programs, span, stages in schedule(by_token, batch, tokens, rows, state.device):
        launch_by_name(
            superpose_bwd_kernel,
            programs,
            options,
            state=state,
            phase=call.phase,
            ids=table.ids,
            mask=call.mask,
            norms=call.norms,
            result=call.result,
            lengths=call.lengths,
            upstream=call.result_gradient,
            incoming=incoming,
            coefficients=coefficients,
            dots=dots,
            out_state=out_state,
            out_phase=out_phase,
            batch=batch,
            tokens=tokens,
            span=span,
            stages=stages,
            dim=dim,
            SUMS=KetTile(rows, block),
            TOKENS=KetTile(rows, block, alike=state.is_complex(), shortest=table.floor),
            MODE=mode,
        )
    return incoming, coefficients
