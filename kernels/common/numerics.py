"""Arithmetic that the kernels share: sines, lengths, and float32 products on float16 tensor cores."""

from typing import Any

import triton
import triton.language as tl

# Entries of unit kets are multiplied by this before they are split, to use the top of float16's range.
UNIT_SCALE = tl.constexpr(2.0**14)
UNIT_INVERSE = tl.constexpr(2.0**-14)
LOWEST = tl.constexpr(-3.0e38)
LENGTH_FLOOR = tl.constexpr(1e-20)  # as in qlayers/ops/embedding/damp_short_rows.py


@triton.jit
def _reduce_large(angle: tl.tensor) -> Any:
    """Payne and Hanek's reduction: the mantissa times the 64 bits of 1 / 2π that matter at this exponent."""
    bits = angle.to(tl.int32, bitcast=True)
    offset = tl.maximum(((bits >> 23) & 255) - 86, 0)
    first = tl.full(angle.shape, 0x28BE60DB9391054A, tl.uint64)
    second = tl.full(angle.shape, 0x7F09D5F47D4D3770, tl.uint64)
    third = tl.full(angle.shape, 0x36D8A5664F10E410, tl.uint64)
    high = tl.where(offset < 64, tl.full(angle.shape, 0, tl.uint64), tl.where(offset < 128, first, second))
    low = tl.where(offset < 64, first, tl.where(offset < 128, second, third))
    shift = (offset & 63).to(tl.uint64)
    window = (high << shift) | ((low >> 1) >> (63 - shift))
    turns = ((((bits & 0x7FFFFF) | 0x800000).to(tl.uint64) * window) >> 32).to(tl.uint32).to(tl.int32, bitcast=True)
    turns = tl.where(bits < 0, -turns, turns)
    rest = (turns << 2) >> 2
    # The last term turns an infinite angle into NaN.
    return rest.to(tl.float32) * 1.4629180792671596e-09 + angle * 0.0, (turns >> 30) + ((turns >> 29) & 1)


@triton.jit
def _flip_sign(x: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) ^ (bits & -0x80000000)).to(tl.float32, bitcast=True)


@triton.jit
def cos_and_sin(angle: tl.tensor) -> Any:
    """Both to about 1e-7 at any angle, from one reduction. Libdevice's would make two, and use local memory."""
    rounded = tl.fma(angle, 0.6366197723675814, 12582912.0)  # 1.5 · 2^23: the sum's last bits count quarter turns
    quadrant = rounded.to(tl.int32, bitcast=True)
    count = rounded - 12582912.0
    # π / 2 in three parts, the first two so short that their products are exact up to 8192.
    rest = tl.fma(count, -1.5703125, angle)
    rest = tl.fma(count, -4.837512969970703125e-4, rest)
    rest = tl.fma(count, -7.54978995489188216e-8, rest)
    if tl.max(tl.abs(angle)) > 8192.0:
        large_rest, large_quadrant = _reduce_large(angle)
        large = tl.abs(angle) > 8192.0
        rest = tl.where(large, large_rest, rest)
        quadrant = tl.where(large, large_quadrant, quadrant)
    square = rest * rest
    odd = tl.fma(tl.fma(square, -1.9515295891e-4, 8.3321608736e-3), square, -1.6666654611e-1)
    odd = tl.fma(odd * square, rest, rest)
    even = tl.fma(tl.fma(square, 2.443315711809948e-5, -1.388731625493765e-3), square, 4.166664568298827e-2)
    even = tl.fma(tl.fma(even, square, -0.5), square, 1.0)
    swap = (quadrant & 1) != 0
    cos, sin = tl.where(swap, odd, even), tl.where(swap, even, odd)
    return _flip_sign(cos, (quadrant + 1) << 30), _flip_sign(sin, quadrant << 30)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return (tl.maximum(exponent + 127, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def no_squares(ROWS: tl.constexpr) -> Any:
    """A sum of squares for each row is a pair: an exponent e, and the sum for the row times 2^-e.

    So no square overflows or vanishes, with no float64, which consumer cards run at 1/64 of the rate.
    """
    return tl.full((ROWS,), -126, tl.int32), tl.full((ROWS,), 0, tl.float32)


@triton.jit
def add_squares(exponent: tl.tensor, squares: tl.tensor, x: tl.tensor) -> Any:
    own = (tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1) >> 23) - 127
    larger = tl.minimum(tl.maximum(exponent, own), 126)
    scaled = x * _power_of_two(-larger)[:, None]
    # A plain product would be fused into the sum across threads, which would then disagree in their last bits.
    return larger, squares * _power_of_two(2 * (exponent - larger)) + tl.sum(tl.fma(scaled, scaled, 0.0), 1)


@triton.jit
def root(exponent: tl.tensor, squares: tl.tensor, SHORTEST: tl.constexpr = 0.0) -> tl.tensor:
    """The length, lifted to `SHORTEST`. Below the smallest normal number it is zero, so its reciprocal is finite."""
    length = tl.sqrt_rn(squares) * _power_of_two(exponent)
    length = tl.where(length * 16777216.0 < 1.9721522630525295e-31, 0.0, length)
    return tl.where((squares > 0) & (length < SHORTEST), SHORTEST, length) if SHORTEST > 0 else length


@triton.jit
def lifted(x: tl.tensor, exponent: tl.tensor, squares: tl.tensor, SHORTEST: tl.constexpr) -> tl.tensor:
    """A tile of rows, with those that are short but not zero at the length `SHORTEST`."""
    short = (squares > 0) & (root(exponent, squares) < SHORTEST)
    scale, stretch = (
        tl.where(short, _power_of_two(-exponent), 1.0),
        tl.where(short, SHORTEST / tl.sqrt_rn(squares), 1.0),
    )
    return x * scale[:, None] * stretch[:, None]


@triton.jit
def damping(exponent: tl.tensor, squares: tl.tensor, SHORTEST: tl.constexpr) -> tl.tensor:
    """The factor of each row's gradient: length / `SHORTEST` if it is short but not zero, and else one."""
    length = root(exponent, squares, LENGTH_FLOOR)
    return tl.where((squares > 0) & (length < SHORTEST), length / SHORTEST, 1.0)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x, and zero at zero."""
    return tl.where(x == 0, 0.0, 1.0 / x)


@triton.jit
def clamped(p: tl.tensor) -> tl.tensor:
    """Into [0, 1], but NaN stays."""
    return tl.where(p < 0, 0.0, tl.where(p > 1, 1.0, p))


@triton.jit
def multiply(
    x: tl.tensor, y: tl.tensor, u: tl.tensor, v: tl.tensor, LEFT_PARTS: tl.constexpr = 2, RIGHT_PARTS: tl.constexpr = 2
) -> Any:
    """The parts of (x + iy)(u + iv), entry by entry. A factor of one part is real."""
    if RIGHT_PARTS == 1:
        re, im = x * u, y * u if LEFT_PARTS == 2 else y
    elif LEFT_PARTS == 1:
        re, im = x * u, x * v
    else:
        re, im = x * u - y * v, x * v + y * u
    return re, im


@triton.jit
def add_product(
    re: tl.tensor,
    im: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    u: tl.tensor,
    v: tl.tensor,
    LEFT_PARTS: tl.constexpr = 2,
    RIGHT_PARTS: tl.constexpr = 2,
) -> Any:
    """Add the matrix product (x + iy)(u + iv), in plain float32. A factor of one part is real."""
    re = tl.dot(x, u, re, input_precision="ieee")
    if LEFT_PARTS == 2 and RIGHT_PARTS == 2:
        re = tl.dot(-y, v, re, input_precision="ieee")
    if RIGHT_PARTS == 2:
        im = tl.dot(x, v, im, input_precision="ieee")
    if LEFT_PARTS == 2:
        im = tl.dot(y, u, im, input_precision="ieee")
    return re, im


@triton.jit
def scale_and_inverse(peak: tl.tensor) -> Any:
    """The power of two that brings a magnitude to just under 2^15, and its reciprocal."""
    exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23) & 255, 15)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def halves(x: tl.tensor) -> Any:
    """Two float16 numbers whose sum holds 22 bits of a scaled float32."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def product(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """One tile's matrix product, small terms first. The caller adds it up, because tensor cores truncate their sums."""
    if SPLIT:
        part = tl.dot(a_low, b_high)
        part = tl.dot(a_high, b_low, part)
        part = tl.dot(a_high, b_high, part)
    else:
        part = tl.dot(a_high, b_high)
    return part
