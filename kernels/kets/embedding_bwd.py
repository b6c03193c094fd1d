"""Gradients of tables, summed over the tokens of each row in a fixed order.

The tokens are sorted by id. What a row receives is linear in Σ c_l g_l over its segment, so the phase is turned and the
norm is undone once a row. Runs of `_RUN` tokens with one id are summed beforehand and in parallel, so that a frequent
word does not hold up its program.
"""

import torch
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, floats, kernel, launch, row_tile
from qlayers.kernels.common.numerics import LENGTH_FLOOR, damping, lifted, reciprocal
from qlayers.kernels.common.tiles import load, locate, program, squares_of_rows, store, there_and_back
from qlayers.kernels.kets.normalize_bwd import read_frame

_RUN = tl.constexpr(32)


@kernel
def sort_keys_kernel(
    ids: tl.tensor,
    mask: tl.tensor,
    norms: tl.tensor,
    keys: tl.tensor,
    tokens: tl.int64,
    table_rows: tl.int64,
    padding: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """The id of each token that counts, and −1, which no row collects, for the others."""
    token = program() * BLOCK + tl.arange(0, BLOCK)
    row, live = locate(ids, mask, token, token < tokens, table_rows, padding)
    if norms is not None:
        live = live & (tl.load(norms + token, live, 0.0) != 0)
    tl.store(keys + token, tl.where(live, row, -1), token < tokens)


@kernel
def embedding_run_sums_kernel(
    incoming: tl.tensor,
    coefficients: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    run_sums: tl.tensor,
    runs: tl.int64,
    share: tl.int64,
    dim: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(dim, BLOCK)
    run = program() // blocks * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % blocks * BLOCK
    key = tl.load(keys + run * _RUN, run < runs, -1)
    live = (key >= 0) & (key == tl.load(keys + run * _RUN + _RUN - 1, run < runs, -1))
    if tl.max(live.to(tl.int32)) != 0:
        total = tl.full((ROWS, 2 * BLOCK), 0, tl.float32)
        for step in range(_RUN):
            token = tl.load(order + run * _RUN + step, live, 0)
            tile = load(incoming, token // share, live, 2 * start, 2 * dim, 2 * BLOCK)
            if coefficients is not None:
                tile *= tl.load(coefficients + token, live, 0.0)[:, None]
            total += tile
        store(run_sums, run, live, 2 * start, 2 * dim, total)


@kernel
def embedding_bwd_kernel(
    amplitude: tl.tensor,
    phase: tl.tensor,
    norms: tl.tensor,
    incoming: tl.tensor,
    coefficients: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    run_sums: tl.tensor,
    out_amplitude: tl.tensor,
    out_phase: tl.tensor,
    share: tl.int64,
    dim: tl.tensor,
    SHORTEST: tl.constexpr,
    SOFTMAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row has its own program, since rows differ too much in their numbers of tokens to share a loop."""
    first, last = tl.load(bounds + program()), tl.load(bounds + program() + 1)
    one = tl.arange(0, 1).to(tl.int64)
    row, inside = program() + one, one == 0
    live = last + one > first
    first_run = (first + _RUN - 1) // _RUN
    runs = tl.maximum(last // _RUN - first_run, 0)
    if norms is not None:
        inverse = reciprocal(tl.load(norms + tl.load(order + first, last > first, 0), last > first, 0.0))
    if SHORTEST > 0:
        exponent, squares = squares_of_rows(amplitude, row, live, dim, BLOCK)
    blocks = tl.cdiv(dim, BLOCK)
    dot = tl.full((1,), 0, tl.float32)
    for step in range(blocks - 1 if norms is None else 0, 2 * blocks - 1):
        start = there_and_back(step, blocks, BLOCK)
        total = tl.full((1, 2 * BLOCK), 0, tl.float32)
        for single in range(first, last - runs * _RUN):
            token = tl.load(order + single + tl.where(single < first_run * _RUN, 0, runs * _RUN))
            coefficient = 1.0 if coefficients is None else tl.load(coefficients + token)
            total += coefficient * load(incoming, token // share + one, inside, 2 * start, 2 * dim, 2 * BLOCK)
        for run in range(first_run, first_run + runs):
            total += load(run_sums, run + one, inside, 2 * start, 2 * dim, 2 * BLOCK)
        ket, along, across = read_frame(amplitude, phase, row, live, start, dim, total, False, 2)
        if SHORTEST > 0:
            ket = lifted(ket, exponent, squares, LENGTH_FLOOR)
        if norms is not None:
            ket *= inverse
            if step < blocks:
                dot += tl.sum(ket * along, 1)
        if step >= blocks - 1:
            if norms is not None:
                along = (along - ket * dot[:, None]) * inverse
            if SOFTMAX:
                along += ket * dot[:, None]
            if SHORTEST > 0:
                along *= damping(exponent, squares, SHORTEST)[:, None]
            if out_amplitude is not None:
                store(out_amplitude, row, inside, start, dim, along)
            if out_phase is not None:
                store(out_phase, row, inside, start, dim, ket * across)


def empty_keys(like: Tensor, tokens: int, rows: int) -> Tensor:
    return like.new_empty(tokens, dtype=torch.int32 if rows < 2**31 - 1 else torch.int64)  # a sort takes them bytewise


def fill_keys(
    ids: Tensor, mask: Tensor | None, norms: Tensor | None, tokens: int, rows: int, padding: int = -1
) -> Tensor:
    keys = empty_keys(ids, tokens, rows)
    launch(sort_keys_kernel, cdiv(tokens, 512), Options(), ids, mask, norms, keys, tokens, rows, padding, 512)
    return keys


def sort_by_row(keys: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The keys in order, the token of each, and where the tokens of each row start, and end."""
    keys, order = keys.sort(stable=True)
    return keys, order, torch.searchsorted(keys, torch.arange(rows + 1, dtype=keys.dtype, device=keys.device))


def table_gradients(
    call: Call, share: int, norms: Tensor | None, incoming: Tensor, coefficients: Tensor | None
) -> None:
    """Fill the tables' gradients from one incoming ket for each `share` tokens. With no norms, none was normalised."""
    amplitude, phase, ids, mask = call.amplitude, call.phase, call.ids, call.mask
    batch, dim, table_rows = call.batch, call.dim, call.rows
    tokens = batch * share
    keys, order, bounds = sort_by_row(fill_keys(ids, mask, norms, tokens, table_rows, call.padding), table_rows)
    rows, block, options = row_tile(dim)
    runs = tokens // _RUN.value
    run_sums = floats(amplitude, max(runs, 1), 2 * dim)
    arguments = incoming, coefficients, keys, order, run_sums, runs, share, dim, rows, block
    launch(embedding_run_sums_kernel, cdiv(runs, rows) * cdiv(dim, block), options, *arguments)
    launch(
        embedding_bwd_kernel,
        table_rows,
        Options(num_warps=max(block // 256, 1)),
        *(
            amplitude,
            phase,
            norms,
            incoming,
            coefficients,
            order,
            bounds,
            run_sums,
            call.amplitude_gradient,
            call.phase_gradient,
        ),
        *(share, dim, call.shortest, norms is not None and call.weighting == "norm", block),
    )
