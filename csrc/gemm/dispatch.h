// Products of strided matrices, which may be real or complex, transposed or conjugated. `multiply` picks the kernel.
#pragma once

#include "binding/pass.h"
#include "gemm/blocked.h"

struct Matrix {
    float* data;
    bool real;
    Index rows, columns, batch_step, row_step, column_step;  // steps count entries; the row or the column step is 1
    float im_sign = 1;

    Matrix operator[](Index index) const {
        Matrix one = *this;
        return one.data += index * batch_step * (real ? 1 : 2), one;
    }
    Matrix transposed() const { return {data, real, columns, rows, batch_step, column_step, row_step, im_sign}; }
    Matrix adjoint() const { return {data, real, columns, rows, batch_step, column_step, row_step, -im_sign}; }

    bool by_rows() const { return column_step == 1 || columns == 1; }
    bool by_columns() const { return row_step == 1 || rows == 1; }
    INLINE float* address(Index i, Index j) const { return data + (i * row_step + j * column_step) * (real ? 1 : 2); }

    // These four need by_rows(). The last two are a `Reader` and a `Writer` for `Gemm`.
    INLINE Complex at(Index i, Index j) const {
        if (real) return {load(address(i, j), columns - j), Vec{}};
        const Complex value = load_complex(address(i, j), columns - j);
        return {value.re, value.im * im_sign};
    }
    INLINE void put(Index i, Index j, Complex value, Index count) const {
        real ? store(address(i, j), value.re, count) : store_complex(address(i, j), value, count);
    }
    void operator()(Index i, Index first, Index count, float* re, float* im) const {
        if (count < row_step) prefetch(address(i + LINES_AHEAD, first), real ? count : 2 * count);
        for (Index j = 0; j < count; j += W) {
            const Complex value = at(i, first + j);
            const Bits inside = Bits(lane_numbers() < int(count - j));  // the rest of the row may hold NaN
            store(im + j, Vec(Bits(value.im) & inside)), store(re + j, Vec(Bits(value.re) & inside));
        }
    }
    auto writer() const {
        return [this](Index i, Index first, Index count, const float* re, const float* im) {
            for (Index j = 0; j < count; j += W) put(i, first + j, {load(re + j), load(im + j)}, count - j);
        };
    }
};

// Computes each entry as a dot product. This suits a small result whose operands are both contiguous along the terms.
inline void multiply_by_dots(const Matrix& a, const Matrix& b_transposed, const Matrix& c) {
    for (Index i = 0; i < c.rows; ++i) {
        for (Index j = 0; j < c.columns; ++j) {
            Complex total = {};
            for (Index first = 0; first < a.columns; first += 256 * W) {  // two levels keep a long sum accurate
                Complex part = {};
                for (Index k = first; k < std::min(a.columns, first + 256 * W); k += W)
                    part = part + a.at(i, k) * b_transposed.at(j, k);
                total = total + part;
            }
            c.put(i, j, {splat(sum(total.re)), splat(sum(total.im))}, 1);
        }
    }
}

constexpr Index SMALL_TERMS = 128;

// For matrices that are too small to be worth packing. W columns of b are copied to the stack, and a is read in place.
template <bool RealLeft>
void multiply_small(const Matrix& a, const Matrix& b, const Matrix& c) {
    constexpr int HEIGHT = 4;
    const Index terms = a.columns, step = a.column_step * (RealLeft ? 1 : 2);
    Vec re[SMALL_TERMS], im[SMALL_TERMS];
    for (Index j = 0; j < c.columns; j += W) {
        for (Index k = 0; b.by_rows() && k < terms; ++k) {
            const Complex value = b.at(k, j);
            re[k] = value.re, im[k] = value.im;
        }
        for (Index k = 0; !b.by_rows() && k < terms; k += W) {
            for (Index i = 0; i < W; ++i) {
                const Complex value = j + i < c.columns ? b.transposed().at(j + i, k) : Complex{};
                re[k + i] = value.re, im[k + i] = value.im;
            }
            transpose(reinterpret_cast<Vec(&)[W]>(re[k]));
            if (!b.real) transpose(reinterpret_cast<Vec(&)[W]>(im[k]));
        }
        for (Index top = 0; top < c.rows; top += HEIGHT) {
            const float* rows[HEIGHT];
            Complex of_re[HEIGHT] = {}, of_im[HEIGHT] = {};
            for (int i = 0; i < HEIGHT; ++i) rows[i] = a.address(std::min(top + i, c.rows - 1), 0);
            for (Index k = 0; k < terms; ++k) {
#pragma GCC unroll 4
                for (int i = 0; i < HEIGHT; ++i) {
                    of_re[i] = of_re[i] + Complex{re[k], im[k]} * rows[i][k * step];
                    if (!RealLeft) of_im[i] = of_im[i] + Complex{re[k], im[k]} * rows[i][k * step + 1];
                }
            }
#pragma GCC unroll 4
            for (int i = 0; i < HEIGHT; ++i) {
                const Complex turned = Complex{-of_im[i].im, of_im[i].re} * a.im_sign;
                if (top + i < c.rows) c.put(top + i, j, of_re[i] + turned, c.columns - j);
            }
        }
    }
}

// c = a b, or its real part if c is real.
inline void multiply(Engine engine, const Matrix& a, const Matrix& b, const Matrix& c) {
    if (!c.by_rows() || (c.columns == 1 && c.rows > 1 && c.row_step == 1 && a.by_columns()))
        return multiply(engine, b.transposed(), a.transposed(), c.transposed());
    const Index terms = a.columns, entries = c.rows * c.columns;
    if (terms == 1 && b.by_rows() && a.real) {  // an outer product, as in the gradient of a dot product
        for (Index i = 0; i < c.rows; ++i)
            for (Index j = 0; j < c.columns; j += W) c.put(i, j, b.at(0, j) * *a.address(i, 0), c.columns - j);
        return;
    }
    if (a.by_rows() && b.by_columns() && entries <= 16 && terms >= entries * W / 4)
        return multiply_by_dots(a, b.transposed(), c);
    if (terms <= SMALL_TERMS && (entries * terms <= 32 * 32 * 32 || (c.rows <= 4 && engine.threads == 1)))
        return (a.real ? multiply_small<true> : multiply_small<false>)(a, b, c);
    const Matrix left = a.by_rows() ? a : a.transposed(), right = b.by_rows() ? b : b.transposed();
    const bool real = c.real && (a.real || b.real);
    Gemm(engine, real ? Field::real : Field::complex, c.rows, c.columns, terms)
        .run({left, a.by_rows()}, {right, !b.by_rows()}, c.writer());
}
