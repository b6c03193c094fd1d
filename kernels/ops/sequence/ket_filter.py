"""A ket that follows its outcomes, in double precision. One program takes a sequence from end to end."""

from typing import Any

import torch
import triton
import triton.language as tl

from qlayers.backends import Call
from qlayers.kernels.common.launch import Options, cdiv, fitted, kernel, launch, parts_of
from qlayers.kernels.common.tiles import load_in_double, locate, program, store_numbers
from qlayers.kernels.kets.embedding_bwd import fill_keys, sort_by_row
from qlayers.kernels.sequence.scan import MARGIN, PROGRAMS, is_impossible

_RUN = tl.constexpr(256)  # parts of a ket that are handled together; no two threads may share one
_OPTIONS = Options(num_warps=8, maxnreg=255)


@triton.jit
def _apply(
    matrix: tl.tensor,
    ket: tl.tensor,
    image: tl.tensor,
    dim: tl.tensor,
    ADJOINT: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    """Store K ket or K† ket. Return Σ |K_ij|² |ket_j|², which it would have if nothing cancelled, and Σ |K_ij|²."""
    local, zero = tl.arange(0, BLOCK), tl.full((BLOCK,), 0, tl.float64)
    reach, squares = zero, zero
    for top in range(0, dim, BLOCK):
        i, re, im = top + local, zero, zero
        for left in range(0, dim, BLOCK):
            row, j = i[:, None].to(tl.int64), (left + local)[None, :].to(tl.int64)
            a, b = load_in_double(matrix, j * dim + row if ADJOINT else row * dim + j, (row < dim) & (j < dim), PARTS)
            x, y = load_in_double(ket, j, j < dim, PARTS)
            if ADJOINT:
                b = -b
            re += tl.sum(a * x - b * y, 1)
            if PARTS == 2:
                im += tl.sum(a * y + b * x, 1)
            reach += tl.sum((a * a + b * b) * (x * x + y * y), 1)
            squares += tl.sum(a * a + b * b, 1)
        tl.store(image + PARTS * i, re, i < dim)
        if PARTS == 2:
            tl.store(image + 2 * i + 1, im, i < dim)
    tl.debug_barrier()
    return tl.sum(reach), tl.sum(squares)


@triton.jit
def _dot(x: tl.tensor, y: tl.tensor, width: tl.tensor) -> tl.tensor:
    total = tl.full((_RUN,), 0, tl.float64)
    for first in range(0, width, _RUN):
        at = first + tl.arange(0, _RUN)
        total += tl.load(x + at, at < width, 0.0) * tl.load(y + at, at < width, 0.0)
    return tl.sum(total)


@triton.jit
def _scale(source: tl.tensor, factor: tl.tensor, target: tl.tensor, width: tl.tensor) -> None:
    for first in range(0, width, _RUN):
        at = first + tl.arange(0, _RUN)
        tl.store(target + at, tl.load(source + at, at < width, 0.0) * factor, at < width)
    tl.debug_barrier()


@triton.jit
def _normalise(start: tl.tensor, ket: tl.tensor, width: tl.tensor, margin: tl.tensor) -> tl.tensor:
    """Return the inverse of the length. A unit ket keeps its bits, so a stream in chunks equals the stream whole."""
    peaks = tl.full((_RUN,), 0, tl.float64)
    for first in range(0, width, _RUN):
        at = first + tl.arange(0, _RUN)
        peaks = tl.maximum(peaks, tl.abs(tl.load(start + at, at < width, 0.0)))
    peak, is_unit = tl.max(peaks), tl.abs(_dot(start, start, width) - 1) <= 4 * margin
    scale = tl.where(is_unit, 1.0, tl.where(peak.to(tl.int64, bitcast=True) >> 52 == 0, 0.0, 1 / peak))
    _scale(start, scale, ket, width)
    inverse = tl.where(is_unit, 1.0, tl.where(scale == 0, 0.0, 1 / tl.sqrt(_dot(ket, ket, width))))
    _scale(ket, inverse, ket, width)
    return scale * inverse


@kernel
def ket_filter_fwd_kernel(
    start: tl.tensor,
    kraus: tl.tensor,
    outcomes: tl.tensor,
    mask: tl.tensor,
    images: tl.tensor,
    last: tl.tensor,
    logarithms: tl.tensor,
    kets: tl.tensor,
    inverses: tl.tensor,
    start_inverses: tl.tensor,
    tokens: tl.int64,
    symbols: tl.int64,
    dim: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    width, margin = PARTS * dim, tl.full((), 1, tl.float64) * (dim + 1) * MARGIN
    ket, image = last + program() * width, images + program() * width
    start_inverse = _normalise(start + program() * width, ket, width, margin)
    if start_inverses is not None:
        tl.store(start_inverses + program(), start_inverse)
    for time in range(0, tokens):
        token = program() * tokens + time
        symbol, live = locate(outcomes, mask, token, time < tokens, symbols)
        logarithm, inverse = tl.full((), 0, tl.float64), tl.full((), 1, tl.float64)
        if kets is not None:
            _scale(ket, 1.0, kets + token * width, width)
        if live:
            reach, squares = _apply(kraus + symbol * dim * width, ket, image, dim, False, PARTS, BLOCK)
            chance = _dot(image, image, width)
            impossible = is_impossible(chance, reach, squares, margin)
            inverse = tl.where(impossible, 0.0, 1 / tl.sqrt(chance))
            logarithm = tl.where(impossible, -float("inf"), tl.log(chance))
            _scale(image, inverse, ket, width)
        tl.store(logarithms + token, logarithm.to(tl.float32))
        if inverses is not None:
            tl.store(inverses + token, inverse)


@triton.jit
def _unscale(
    pull: tl.tensor, ket: tl.tensor, of_logarithm: tl.tensor, inverse: tl.tensor, target: tl.tensor, width: tl.tensor
) -> None:
    """From the gradient of a unit ket and of the logarithm of its squared norm, to that of the ket before scaling."""
    along = 2 * of_logarithm - _dot(pull, ket, width)
    for first in range(0, width, _RUN):
        at = first + tl.arange(0, _RUN)
        entries = tl.load(pull + at, at < width, 0.0) + along * tl.load(ket + at, at < width, 0.0)
        # What reaches an impossible outcome may well be NaN.
        tl.store(target + at, tl.where(inverse == 0, 0.0, entries * inverse), at < width)
    tl.debug_barrier()


@kernel
def ket_filter_bwd_kernel(
    upstream: tl.tensor,
    last_upstream: tl.tensor,
    kraus: tl.tensor,
    outcomes: tl.tensor,
    mask: tl.tensor,
    last: tl.tensor,
    kets: tl.tensor,
    inverses: tl.tensor,
    start_inverses: tl.tensor,
    pulls: tl.tensor,
    start_gradient: tl.tensor,
    tokens: tl.int64,
    symbols: tl.int64,
    dim: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Carry the ket's gradient back to the start, and keep in `pulls` that of each step's image."""
    width = PARTS * dim
    pull, ket = start_gradient + program() * width, last + program() * width
    _scale(last_upstream + program() * width, 1.0, pull, width)
    for time in range(0, tokens):
        token = (program() + 1) * tokens - 1 - time
        symbol, live = locate(outcomes, mask, token, time < tokens, symbols)
        if live:
            own = pulls + token * width
            _unscale(pull, ket, tl.load(upstream + token).to(tl.float64), tl.load(inverses + token), own, width)
            _apply(kraus + symbol * dim * width, own, pull, dim, True, PARTS, BLOCK)
        ket = kets + token * width
    _unscale(pull, ket, 0.0, tl.load(start_inverses + program()), pull, width)


@kernel
def ket_filter_kraus_bwd_kernel(
    pulls: tl.tensor,
    kets: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    symbols: tl.int64,
    shares: tl.int64,
    dim: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program sums one tile of pull ket† over one share of the steps that have its symbol."""
    tiles, local = tl.cdiv(dim, BLOCK), tl.arange(0, BLOCK)
    tile, matrix = tl.program_id(0) % (tiles * tiles), program() // (tiles * tiles)
    i, left = tile // tiles * BLOCK + local, tile % tiles * BLOCK
    row, j, end = i[:, None], (left + local)[None, :], tl.load(bounds + matrix % symbols + 1)
    re, im = tl.full((BLOCK, BLOCK), 0, tl.float64), tl.full((BLOCK, BLOCK), 0, tl.float64)
    for slot in range(tl.load(bounds + matrix % symbols) + matrix // symbols, end, shares):
        token = tl.load(order + slot).to(tl.int64)
        a, b = load_in_double(pulls, token * dim + row, row < dim, PARTS)
        x, y = load_in_double(kets, token * dim + j, j < dim, PARTS)
        re += a * x + b * y
        if PARTS == 2:
            im += b * x - a * y
    store_numbers(out, matrix * dim + i, i < dim, left, dim, re.to(tl.float32), im.to(tl.float32), PARTS)


def forward(call: Call) -> None:
    tensors = call.start, call.kraus, call.outcomes, call.mask, torch.empty_like(call.start), call.last, call.result
    sizes = call.tokens, call.symbols, call.dim, parts_of(call.kraus), fitted(call.dim, 32)
    launch(ket_filter_fwd_kernel, call.batch, _OPTIONS, *tensors, call.kets, call.inverses, call.start_inverses, *sizes)


def backward(call: Call) -> None:
    steps, symbols, dim, parts = call.batch * call.tokens, call.symbols, call.dim, parts_of(call.kraus)
    pulls = torch.empty_like(call.kets)
    of_start = torch.empty_like(call.start) if call.start_gradient is None else call.start_gradient
    given = call.result_gradient, call.last_gradient, call.kraus, call.outcomes, call.mask
    tensors = *given, call.last, call.kets, call.inverses, call.start_inverses, pulls, of_start
    launch(ket_filter_bwd_kernel, call.batch, _OPTIONS, *tensors, call.tokens, symbols, dim, parts, fitted(dim, 32))
    if call.kraus_gradient is None:
        return
    order, bounds = sort_by_row(fill_keys(call.outcomes, call.mask, None, steps, symbols), symbols)[1:]
    block = fitted(dim, 32)
    tiles = symbols * cdiv(dim, block) ** 2
    shares = max(min(PROGRAMS // tiles, steps // (16 * symbols)), 1)
    out = call.kraus_gradient if shares == 1 else call.kraus.new_empty(shares, *call.kraus.shape)
    sizes = symbols, shares, dim, parts, block
    launch(ket_filter_kraus_bwd_kernel, shares * tiles, _OPTIONS, pulls, call.kets, order, bounds, out, *sizes)
    if shares > 1:
        torch.sum(out, 0, out=call.kraus_gradient)
