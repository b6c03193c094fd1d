"""The adjoint of making a unit ket: every gradient of a ket, amplitude or phase ends here.

With ψ = unit(ket), an incoming g and a coefficient c, the ket gets gain · c · (g − ψ Re⟨ψ|g⟩) / ‖ket‖, plus ψ times
the gradient of its norm. Amplitudes and phases work in the frame that turns with the phase, where ψ is real.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.launch import cdiv, kernel, launch, row_tile
from qlayers.kernels.common.numerics import cos_and_sin, lifted, reciprocal
from qlayers.kernels.common.tiles import alternate_columns, load, parts, program, squares_of_rows, store, there_and_back


class KetTile(NamedTuple):
    """The constants of a tile of kets and of their incoming gradient."""

    rows: int
    block: int
    parts: int = 2  # of each number of the gradient
    alike: bool = True  # whether the kets have as many parts; otherwise they are amplitudes
    shortest: float = 0.0  # the length to which shorter rows were lifted


@triton.jit
def read_frame(
    state: tl.tensor,
    phase: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    dim: tl.tensor,
    incoming: tl.tensor,
    ALIKE: tl.constexpr,
    PARTS: tl.constexpr,
) -> Any:
    """A tile of kets, the incoming gradient in the same coordinates, and the part of it that goes to the phases.

    Each entry of the gradient has `PARTS` real numbers. So has each entry of the kets if they are `ALIKE`, and
    otherwise they are amplitudes.
    """
    if ALIKE:
        ket, along, across = load(state, row, live, PARTS * start, PARTS * dim, incoming.shape[1]), incoming, incoming
    else:
        ket = load(state, row, live, start, dim, incoming.shape[1] // 2)
        along, across = parts(incoming)
        if phase is not None:
            cos, sin = cos_and_sin(load(phase, row, live, start, dim, incoming.shape[1] // 2))
            along, across = along * cos + across * sin, across * cos - along * sin
    return ket, along, across


@triton.jit
def _gather(
    incoming: tl.tensor,
    factors: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    terms: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    dim: tl.tensor,
    MODE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    if terms is None:
        total = load(incoming, row, live, PARTS * start, PARTS * dim, PARTS * BLOCK)
    else:
        total = tl.full((row.shape[0], PARTS * BLOCK), 0, tl.float32)
        for term in range(terms):
            source = term * rows + row
            if MODE == "parted":  # the gradients of the real parts of v and of i·v
                x = load(incoming, 2 * source, live, start, dim, BLOCK)
                tile = alternate_columns(x, -load(incoming, 2 * source + 1, live, start, dim, BLOCK))
            elif MODE == "paired":  # the gradients of v and of i·v
                x, y = parts(load(incoming, 2 * source + 1, live, 2 * start, 2 * dim, 2 * BLOCK))
                tile = load(incoming, 2 * source, live, 2 * start, 2 * dim, 2 * BLOCK) + alternate_columns(y, -x)
            else:
                tile = load(incoming, source, live, PARTS * start, PARTS * dim, PARTS * BLOCK)
            if factors is not None:
                tile *= tl.load(factors + source, live, 0.0)[:, None]
            total += tile
    return total


@triton.jit
def normalize_backward_tile(
    state: tl.tensor,
    norms: tl.tensor,
    incoming: tl.tensor,
    out_state: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    dim: tl.tensor,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    GAIN: tl.constexpr = 1.0,
    count: tl.tensor = 1,
    phase: tl.tensor = None,
    out_phase: tl.tensor = None,
    ids: tl.tensor = None,
    mask: tl.tensor = None,
    factors: tl.tensor = None,
    coefficients: tl.tensor = None,
    radial: tl.tensor = None,
    dots: tl.tensor = None,
) -> None:
    """One tile of `normalize_backward`, from the row `first` on."""
    ROWS: tl.constexpr = TILE.rows
    BLOCK: tl.constexpr = TILE.block
    PARTS: tl.constexpr = TILE.parts
    ALIKE: tl.constexpr = TILE.alike
    SHORTEST: tl.constexpr = TILE.shortest
    token = first + tl.arange(0, ROWS).to(tl.int64)
    inside = token < rows
    row = token % count if MODE == "repeated" else token
    live = inside
    if mask is not None:
        live = live & (tl.load(mask + token, inside, 0) != 0)
    if norms is not None:
        norm = tl.load(norms + row, inside, 0.0)
    if ids is not None:
        live = live & (norm != 0)  # false for an id out of range
        row = tl.load(ids + token, live, 0)
    if SHORTEST > 0:
        exponent, squares = squares_of_rows(state, row, live & (norm == SHORTEST), dim, BLOCK)
    source = token // count if MODE == "shared" or MODE == "softmax" else token
    coefficient = tl.full((ROWS,), 1, tl.float32) if coefficients is None else tl.load(coefficients + token, live, 0.0)
    writes: tl.constexpr = out_state is not None or out_phase is not None
    summed: tl.constexpr = (MODE == "summed" or MODE == "paired") or MODE == "parted"
    blocks = tl.cdiv(dim, BLOCK)
    dot = tl.full((ROWS,), 0, tl.float32)
    for step in range(blocks - 1 if norms is None else 0, 2 * blocks - 1 if writes else blocks):
        start = there_and_back(step, blocks, BLOCK)
        pairs = _gather(
            incoming, factors, source, live, count if summed else None, rows, start, dim, MODE, PARTS, BLOCK
        )
        ket, along, across = read_frame(state, phase, row, live, start, dim, pairs, ALIKE, PARTS)
        if SHORTEST > 0:
            ket = lifted(ket, exponent, squares, SHORTEST)
        if norms is not None:  # used no sooner, so that the loads above need not wait for it
            inverse = reciprocal(norm)[:, None]
            ket *= tl.where(inverse == 0, 0.0, 1.0) if MODE == "unit" else inverse
            coefficient = tl.where(norm == 0, 0.0, coefficient)
            if step < blocks:
                dot += tl.sum(ket * along, 1)
        if writes:  # noqa: SIM102 (decided when compiling, unlike the next)
            if step >= blocks - 1:
                gain = (GAIN * coefficient)[:, None]
                if MODE == "length":
                    along = along * gain * inverse
                elif norms is not None:
                    along = (along - ket * dot[:, None]) * gain * inverse
                if radial is not None:
                    along += ket * tl.load(radial + token, live, 0.0)[:, None]
                if MODE == "softmax":  # Σ c · dot is zero in a superposition, so a token with all the weight has none
                    along += ket * tl.where(coefficient == 1, 0.0, coefficient * dot)[:, None]
                if ALIKE:
                    tl.debug_barrier()  # `out_state` may be `incoming`
                    store(out_state, token, inside, PARTS * start, PARTS * dim, along)
                elif out_state is not None:
                    store(out_state, token, inside, start, dim, along)
                if out_phase is not None:
                    store(out_phase, token, inside, start, dim, ket * across * gain)
    if dots is not None:
        tl.store(dots + token, dot * norm * norm if MODE == "length" else dot, inside)


@kernel
def normalize_bwd_kernel(
    state: tl.tensor,
    phase: tl.tensor,
    mask: tl.tensor,
    norms: tl.tensor,
    incoming: tl.tensor,
    factors: tl.tensor,
    radial: tl.tensor,
    dots: tl.tensor,
    out_state: tl.tensor,
    out_phase: tl.tensor,
    rows: tl.int64,
    count: tl.int64,
    dim: tl.tensor,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    GAIN: tl.constexpr,
) -> None:
    normalize_backward_tile(
        state,
        norms,
        incoming,
        out_state,
        program() * TILE.rows,
        rows,
        dim,
        TILE,
        MODE,
        GAIN,
        count,
        phase=phase,
        out_phase=out_phase,
        mask=mask,
        factors=factors,
        radial=radial,
        dots=dots,
    )


def normalize_backward(
    state: Tensor,
    norms: Tensor | None,
    incoming: Tensor,
    rows: int,
    dim: int,
    out_state: Tensor | None,
    mode: str = "own",
    *,
    gain: float = 1.0,
    phase: Tensor | None = None,
    out_phase: Tensor | None = None,
    mask: Tensor | None = None,
    dots: Tensor | None = None,
    factors: Tensor | None = None,
    radial: Tensor | None = None,
    count: int = 1,
    real: bool = False,
) -> None:
    """Fill the outputs that are given; `dots` gets Re⟨ψ|g⟩. With no norms, nothing was normalised.

    Args:
        mode: where a row finds its ket and its g.
            "own": both in its own row. "unit": the same, with kets that were already divided by their norms.
            "length": as "own", and each coefficient has the squared norm as a factor, as `dots` then has.
            "shared": one g serves `count` rows. "softmax": the same, and the coefficients are a softmax of the norms.
            "repeated": the `count` kets repeat along the rows.
            "summed": g is a sum over `count` leading terms, times `factors`. "paired": the same for doubled vectors.
            "parted": the same for vectors that were doubled for real kets.
        radial: the gradient of the norms.
        real: whether g is real too. Otherwise a real state is an amplitude, and g is complex.
    """
    tile_rows, block, options = row_tile(dim, fused=False)
    tensors = state, phase, mask, norms, incoming, factors, radial, dots, out_state, out_phase
    tile = KetTile(tile_rows, block, parts=1 if real else 2, alike=real or state.is_complex())
    launch(normalize_bwd_kernel, cdiv(rows, tile_rows), options, *tensors, rows, count, dim, tile, mode, gain)
