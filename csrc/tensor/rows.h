// The common cases of an einsum, in which the two innermost loops are a run of rows with nothing else to sum.
#pragma once

#include "tensor/loop_nest.h"

// The second operand of an einsum.
enum class Second { absent, real, complex };

// The factors with their conjugations. Real ones are not widened, or an infinity would turn into NaN.
template <bool FirstComplex, Second Other>
INLINE Complex multiply(Complex x, float first_sign, Complex y, float second_sign) {
    if (FirstComplex) x.im *= first_sign;
    if (Other == Second::absent) return x;
    if (Other == Second::real) return Complex{x.re * y.re, FirstComplex ? x.im * y.re : Vec{}};
    y.im *= second_sign;
    return FirstComplex ? x * y : Complex{x.re * y.re, x.re * y.im};
}

struct RunOfRows {
    const float *first, *second;
    float* result;
    Loop rows, inner;
    float first_sign, second_sign, scale;
    bool complex_result;
};

template <bool IsComplex>
INLINE Complex along_row(const float* row, bool moves, Index i, Index count) {
    if (IsComplex) return moves ? load_complex(row + 2 * i, count) : splat_number<true>(row);
    return {moves ? load(row + i, count) : splat(*row), Vec{}};
}

// Each operand is contiguous or constant along the rows. Their products are stored, or else summed to one number a row.
template <bool FirstComplex, Second Other>
void multiply_rows(const RunOfRows& run) {
    constexpr bool SECOND_COMPLEX = Other == Second::complex;
    const float *first = run.first, *second = run.second;
    float* result = run.result;
    const Loop rows = run.rows, inner = run.inner;
    const float first_sign = run.first_sign, second_sign = run.second_sign, scale = run.scale;
    const bool first_moves = inner.steps[FIRST], second_moves = inner.steps[SECOND],
               complex_result = run.complex_result;
    const Index length = inner.size, parts = complex_result ? 2 : 1;
    const auto product = [=](const float* x, const float* y, Index i, Index count) __attribute__((always_inline)) {
        const Complex own = along_row<FirstComplex>(x, first_moves, i, count);
        const Complex other = Other == Second::absent ? own : along_row<SECOND_COMPLEX>(y, second_moves, i, count);
        return multiply<FirstComplex, Other>(own, first_sign, other, second_sign);
    };
    for (Index row = 0; row < rows.size; ++row) {
        Index i = 0;
        if (inner.summed()) {
            Complex total = {};
            for (; i + W <= length; i += W) total = total + product(first, second, i, W);
            if (i < length) total = total + product(first, second, i, length - i);
            result[0] = sum(total.re) * scale;
            if (complex_result) result[1] = sum(total.im) * scale;
        } else if (complex_result) {
            for (; i + W <= length; i += W) store_complex(result + 2 * i, product(first, second, i, W) * scale, W);
            if (i < length) store_complex(result + 2 * i, product(first, second, i, length - i) * scale, length - i);
        } else {
            for (; i + W <= length; i += W) store(result + i, product(first, second, i, W).re * scale);
            if (i < length) store(result + i, product(first, second, i, length - i).re * scale, length - i);
        }
        first += rows.steps[FIRST] * (1 + FirstComplex), result += rows.steps[RESULT] * parts;
        if (Other != Second::absent) second += rows.steps[SECOND] * (1 + SECOND_COMPLEX);
    }
}

// The one operand is contiguous across the rows, and the result along them. A complex number moves as one double.
template <class Entry>
void transpose_rows(const RunOfRows& run) {
    constexpr int SIDE = Simd<Entry>::width, PARTS = W / SIDE;
    const Index height = run.rows.size, width = run.inner.size;
    const Index from = PARTS * run.inner.steps[FIRST], to = PARTS * run.rows.steps[RESULT];
    const Vec factors = select((lane_numbers() & (PARTS - 1)) != 0, splat(run.first_sign), splat(1)) * run.scale;
    for (Index top = 0; top < height; top += SIDE) {
        for (Index left = 0; left < width; left += SIDE) {
            const float* const source = run.first + left * from + PARTS * top;
            float* const target = run.result + top * to + PARTS * left;
            VecOf<Entry> square[SIDE];
#pragma GCC unroll 16
            for (int i = 0; i < SIDE; ++i)
                square[i] = VecOf<Entry>(left + i < width ? load(source + i * from, PARTS * (height - top)) : Vec{});
            transpose(square);
#pragma GCC unroll 16
            for (int i = 0; i < SIDE; ++i)
                if (top + i < height) store(target + i * to, Vec(square[i]) * factors, PARTS * (width - left));
        }
    }
}
