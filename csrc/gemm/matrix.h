// A strided matrix, which may be real or complex, transposed or conjugated.
#pragma once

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
    Matrix block(Index i, Index j, Index height, Index width) const {
        Matrix part = *this;
        part.rows = std::min(height, rows - i), part.columns = std::min(width, columns - j);
        return part.data = address(i, j), part;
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
