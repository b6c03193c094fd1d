"""Products over many small sites, in double precision as the record explains. No value of a site is stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.launch import INTERPRETED, Options, cdiv, kernel, launch, limits, parts_of
from qlayers.kernels.common.tiles import load_in_double, program

_SIDE = tl.constexpr(32 if INTERPRETED else 8)  # the interpreter's time goes by the number of programs
_SITES = tl.constexpr(8)
_ENTRIES = 2**14 if INTERPRETED else 512  # of a tile in the backward pass
_SMALLEST = tl.constexpr(2.0**-126)
_OPTIONS = Options(maxnreg=255)


@triton.jit
def _is_zero(squares: tl.tensor) -> tl.tensor:
    """Whether a norm is below the smallest normal float32. Its square would not fit a float32 constant."""
    return squares * (1 / _SMALLEST) < _SMALLEST


@triton.jit
def _multiplied(mantissa: tl.tensor, exponent: tl.tensor, factor: tl.tensor) -> Any:
    """A product as a mantissa in [1, 2) and a power of two. Zero and NaN stay as they are."""
    mantissa *= factor
    biased = (mantissa.to(tl.int64, bitcast=True) >> 52) & 2047
    return mantissa * ((2046 - biased) << 52).to(tl.float64, bitcast=True), exponent + biased.to(tl.int32) - 1023


@triton.jit
def _logarithm(mantissa: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Of the product along the last axis."""
    two = tl.full((), 2, tl.float64)
    return tl.sum(tl.log(mantissa), 2) + tl.sum(exponent.to(tl.float64), 2) * tl.log(two)


@kernel
def measure_sites_fwd_kernel(
    kets: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    batch: tl.int64,
    operators: tl.int64,
    sites: tl.int64,
    dim: tl.tensor,
    LOG: tl.constexpr,
    SCALED: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A tile has kets, vectors and sites along its three axes."""
    across = tl.cdiv(operators, _SIDE)
    state, operator = (
        program() // across * _SIDE + tl.arange(0, _SIDE),
        program() % across * _SIDE + tl.arange(0, _SIDE),
    )
    b, g = state[:, None, None], operator[None, :, None]
    top, top_exponent = tl.full((_SIDE, _SIDE, _SITES), 1, tl.float64), tl.full((_SIDE, _SIDE, _SITES), 0, tl.int32)
    left, left_exponent = tl.full((_SIDE, 1, _SITES), 1, tl.float64), tl.full((_SIDE, 1, _SITES), 0, tl.int32)
    right, right_exponent = tl.full((1, _SIDE, _SITES), 1, tl.float64), tl.full((1, _SIDE, _SITES), 0, tl.int32)
    for first in range(0, sites, _SITES):
        site = (first + tl.arange(0, _SITES))[None, None, :]
        re, im = tl.full(top.shape, 0, tl.float64), tl.full(top.shape, 0, tl.float64)
        ket_squares, vector_squares = tl.full(left.shape, 0, tl.float64), tl.full(right.shape, 0, tl.float64)
        for i in range(0, dim):
            x, y = load_in_double(kets, (b * sites + site) * dim + i, (b < batch) & (site < sites), PARTS)
            u, v = load_in_double(vectors, (g * sites + site) * dim + i, (g < operators) & (site < sites), PARTS)
            re, ket_squares, vector_squares = (
                re + (x * u + y * v),
                ket_squares + (x * x + y * y),
                vector_squares + (u * u + v * v),
            )
            if PARTS == 2:
                im += y * u - x * v
        no_ket, no_vector = _is_zero(ket_squares), _is_zero(vector_squares)
        squares = (re * re + im * im) * tl.where(no_ket | no_vector, 0.0, dim if SCALED else 1)
        top, top_exponent = _multiplied(top, top_exponent, tl.where(site < sites, squares, 1.0))
        left, left_exponent = _multiplied(left, left_exponent, tl.where(no_ket, 1.0, ket_squares))
        right, right_exponent = _multiplied(right, right_exponent, tl.where(no_vector, 1.0, vector_squares))
    total = _logarithm(top / (left * right), top_exponent - left_exponent - right_exponent)
    if not SCALED:
        total = tl.where(total > 0, 0.0, total)
    places, inside = (
        state[:, None] * operators + operator[None, :],
        (state < batch)[:, None] & (operator < operators)[None, :],
    )
    found = total if LOG else tl.exp(total)
    tl.store(out + places, found.to(tl.float32), inside)
    if factors is not None:
        tl.store(factors + places, (total != -float("inf")).to(tl.float64) if LOG else found, inside)


@kernel
def measure_sites_bwd_kernel(
    own: tl.tensor,
    others: tl.tensor,
    factors: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    other_rows: tl.int64,
    step: tl.int64,
    other_step: tl.int64,
    sites: tl.int64,
    shares: tl.int64,
    dim: tl.tensor,
    PARTS: tl.constexpr,
    OTHERS: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The gradient of the kets or of the vectors, from one share of the rows of the other operand.

    The axes of a tile are those rows, this operand's pairs of a row and a site, and the entries of a site.
    """
    share = program() % shares
    pair, i = (program() // shares * PAIRS + tl.arange(0, PAIRS))[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    row, site, live = pair // sites, pair % sites, pair < rows * sites
    x, y = load_in_double(own, pair * dim + i, live & (i < dim), PARTS)
    of_x, of_y = tl.full((OTHERS, PAIRS, BLOCK), 0, tl.float64), tl.full((OTHERS, PAIRS, BLOCK), 0, tl.float64)
    for first in range(share * OTHERS, other_rows, shares * OTHERS):
        other = (first + tl.arange(0, OTHERS))[:, None, None]
        place, inside = row * step + other * other_step, live & (other < other_rows)
        factor = tl.load(factors + place, inside, 0.0)
        gain = 2 * factor * tl.load(upstream + place, inside, 0.0).to(tl.float64)
        u, v = load_in_double(others, (other * sites + site) * dim + i, inside & (i < dim), PARTS)
        re = tl.sum(x * u + y * v, 2, keep_dims=True)
        if PARTS == 2:
            im = tl.sum(y * u - x * v, 2, keep_dims=True)
            gain = tl.where(factor == 0, 0.0, gain / (re * re + im * im))  # NaN may reach a zero
            of_x, of_y = of_x + gain * (re * u - im * v), of_y + gain * (re * v + im * u)
        else:
            of_x += tl.where(factor == 0, 0.0, gain / re) * u
    of_x, of_y = tl.sum(of_x, 0, keep_dims=True), tl.sum(of_y, 0, keep_dims=True) if PARTS == 2 else 0.0
    squares = tl.sum(x * x + y * y, 2, keep_dims=True)
    along = tl.where(squares == 0, 0.0, tl.sum(of_x * x + of_y * y, 2, keep_dims=True) / squares)
    places = out + PARTS * ((share * rows * sites + pair) * dim + i)
    tl.store(places, (of_x - along * x).to(tl.float32), live & (i < dim))
    if PARTS == 2:
        tl.store(places + 1, (of_y - along * y).to(tl.float32), live & (i < dim))


def forward(call: Call) -> None:
    programs = cdiv(call.batch, _SIDE.value) * cdiv(call.operators, _SIDE.value)
    tensors = call.kets, call.vectors, call.result, call.factors
    sizes = call.batch, call.operators, call.sites, call.dim, call.log, call.scaled, parts_of(call.kets)
    launch(measure_sites_fwd_kernel, programs, _OPTIONS, *tensors, *sizes)


def _pull_back(call: Call, own: Tensor, others: Tensor, out: Tensor, sizes: tuple[int, int, int, int]) -> None:
    block = triton.next_power_of_2(call.dim)
    pairs = max(_ENTRIES // (4 * block), 1)
    tiles = cdiv(sizes[0] * call.sites, pairs)
    shares = max(min(8 * limits(own.device).processors // tiles, sizes[1] // 64), 1)
    partial = out if shares == 1 else out.new_empty(shares, *out.shape)
    tensors = own, others, call.factors, call.result_gradient, partial
    constants = call.dim, parts_of(own), 4, pairs, block
    launch(measure_sites_bwd_kernel, tiles * shares, _OPTIONS, *tensors, *sizes, call.sites, shares, *constants)
    if shares > 1:
        torch.sum(partial, 0, out=out)


def backward(call: Call) -> None:
    batch, operators = call.batch, call.operators
    if call.kets_gradient is not None:
        _pull_back(call, call.kets, call.vectors, call.kets_gradient, (batch, operators, operators, 1))
    if call.vectors_gradient is not None:
        _pull_back(call, call.vectors, call.kets, call.vectors_gradient, (operators, batch, 1, operators))
