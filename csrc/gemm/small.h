// Products c = a b of matrices that are too small or too narrow to repay `Gemm`'s packing. A complex product is
// computed as a real one, whose columns are the interleaved real and imaginary parts of c.
#pragma once

#include "gemm/matrix.h"
#include "gemm/unpacked_panels.h"

// Each float of the result is a dot product of a row of a and a column of b. Both are contiguous, and both are real or
// both complex. A tile has `Height` rows of four floats.
template <int Height, bool ComplexResult>
void multiply_by_dots(const Matrix& a, const Matrix& b, const Matrix& c) {
    constexpr int WIDTH = ComplexResult ? 2 : 4;
    const Index floats = a.columns * (a.real ? 1 : 2), columns = c.columns;
    const Mask odd = (lane_numbers() & 1) != 0;
    const Vec for_re = select(odd, splat(a.real ? 1 : -a.im_sign * b.im_sign), splat(1));
    const Vec for_im = select(odd, splat(a.im_sign), splat(b.im_sign));
    for (Index first = 0; first < columns; first += WIDTH) {
        const float *rows[Height], *lines[WIDTH];  // past the end, the last one is repeated
#pragma GCC unroll 4
        for (int j = 0; j < WIDTH; ++j) lines[j] = b.address(0, std::min(first + j, columns - 1));
        for (Index top = 0; top < c.rows; top += Height) {
#pragma GCC unroll 4
            for (int i = 0; i < Height; ++i) rows[i] = a.address(std::min(top + i, c.rows - 1), 0);
            Vec totals[4 * Height] = {};
            const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
                Vec factors[4];
#pragma GCC unroll 4
                for (int j = 0; j < WIDTH; ++j) {
                    const Vec line = load(lines[j] + k, count);
                    factors[j * 4 / WIDTH] = line * for_re;
                    if constexpr (ComplexResult) factors[2 * j + 1] = shuffle<Swap<1>>(line, line) * for_im;
                }
#pragma GCC unroll 4
                for (int i = 0; i < Height; ++i) {
                    const Vec row = load(rows[i] + k, count);
#pragma GCC unroll 4
                    for (int j = 0; j < 4; ++j) totals[4 * i + j] += row * factors[j];
                }
            };
            for (Index k = 0; k + W <= floats; k += W) add(k, W);
            if (floats % W) add(floats / W * W, floats % W);
            sum_each<4 * Height>(totals);
            alignas(64) float sums[4 * Height + W] = {};
#pragma GCC unroll 4
            for (int i = 0; i < 4 * Height; i += W) store(sums + i, totals[i / W]);
            for (Index i = 0; i < std::min<Index>(Height, c.rows - top); ++i) {
                if (first + WIDTH <= columns) std::memcpy(c.address(top + i, first), sums + 4 * i, 4 * sizeof(float));
                else store(c.address(top + i, first), load(sums + 4 * i), (columns - first) * 4 / WIDTH);
            }
        }
    }
}

// Calls take(i, row) for each row of a matrix of at most W columns.
template <class Take>
INLINE void for_each_short_row(const Matrix matrix, const Take& take) {
    if (matrix.by_rows()) {
        for (Index i = 0; i < matrix.rows; ++i) take(i, matrix.at(i, 0));
        return;
    }
    const Index entries = matrix.rows * matrix.columns;
    if (entries <= W && matrix.column_step == matrix.rows) {  // one vector holds it all
        const Complex all = Matrix{matrix.data, matrix.real, 1, entries, 0, 0, 1, matrix.im_sign}.at(0, 0);
        for (Index i = 0; i < matrix.rows; ++i) take(i, permute(all, lane_numbers() * int(matrix.rows) + int(i)));
        return;
    }
    for (Index top = 0; top < matrix.rows; top += W) {
        Vec re[W], im[W];
        for (Index j = 0; j < W; ++j) {
            const Complex column = j < matrix.columns ? matrix.transposed().at(j, top) : Complex{};
            re[j] = column.re, im[j] = column.im;
        }
        transpose(re);
        if (!matrix.real) transpose(im);
        for (Index i = top; i < std::min(matrix.rows, top + W); ++i) take(i, Complex{re[i - top], im[i - top]});
    }
}

// a is read in place. Its real parts meet a copy of b, and with two `Parts` its imaginary parts meet a copy of i b.
template <int Parts, bool ComplexResult>
void multiply_by_strips(const Matrix& a, const Matrix& b, const Matrix& c) {
    constexpr Index C_PARTS = ComplexResult ? 2 : 1;
    constexpr Index BAND = 48, STRIP = QLAYERS_REGISTERS / 8 * W;  // a tile of c has BAND rows of STRIP floats
    alignas(64) float copy[DEPTH * STRIP], tile[BAND * STRIP];
    const Index row_step = a.row_step * (a.real ? 1 : 2), term_step = a.column_step * (a.real ? 1 : 2);
    const bool alternates = Parts == 2 && a.by_rows();  // then both parts make one run of terms
    const float a_sign = a.im_sign;
    const Vec b_signs = select((lane_numbers() & 1) != 0, splat(b.im_sign), splat(1));
    for (Index term = 0; term == 0 || term < a.columns; term += DEPTH / Parts) {
        for (Index column = 0; column < c.columns; column += STRIP / C_PARTS) {
            const Matrix strip = b.block(term, column, DEPTH / Parts, STRIP / C_PARTS);
            const Index terms = strip.rows, floats = C_PARTS * strip.columns, pitch = padded(floats);
            const Index step = alternates ? 2 * pitch : pitch, i_b_offset = alternates ? pitch : terms * pitch;
            const auto put = [&](Index k, Index j, Vec pairs) __attribute__((always_inline)) {
                store(copy + k * step + j, pairs);
                if (Parts == 2) store(copy + k * step + i_b_offset + j, times_i(pairs) * a_sign);
            };
            const bool is_interleaved = ComplexResult && !b.real && b.by_rows();
            for (Index j = 0; j < floats; j += is_interleaved ? W : C_PARTS * W) {
                for (Index k = 0; is_interleaved && k < terms; ++k)
                    put(k, j, load(strip.data + 2 * k * strip.row_step + j, floats - j) * b_signs);
                if (is_interleaved) continue;
                const auto take = [&](Index k, Complex z) __attribute__((always_inline)) {
                    if constexpr (ComplexResult) {
                        put(k, j, shuffle<Zip<0>>(z.re, z.im));
                        if (j + W < floats) put(k, j + W, shuffle<Zip<1>>(z.re, z.im));
                    } else {
                        store(copy + k * step + j, z.re);
                        if (Parts == 2) store(copy + k * step + i_b_offset + j, z.im * -a_sign);
                    }
                };
                for_each_short_row(strip.block(0, j / C_PARTS, terms, W), take);
            }
            const bool in_place = floats == pitch;
            for (Index top = 0; top < c.rows; top += BAND) {
                const Index rows = std::min(BAND, c.rows - top);
                const Panel target = {c.address(top, column), C_PARTS * c.row_step};
                const Panel found = in_place ? target : Panel{tile, pitch};
                const Entries left = {a.address(top, term), row_step, alternates ? 1 : term_step};
                multiply_panels(rows, floats, terms << alternates, left, {copy, pitch}, found, in_place && term > 0);
                if (Parts == 2 && !alternates) {
                    const Entries imaginary = {left.data + 1, row_step, term_step};
                    multiply_panels(rows, floats, terms, imaginary, {copy + i_b_offset, pitch}, found, true);
                }
                for (Index i = 0; !in_place && i < rows; ++i) {
                    for (Index j = 0; j < floats; j += W) {
                        if (term) add_to(target[i] + j, load(found[i] + j), floats - j);
                        else store(target[i] + j, load(found[i] + j), floats - j);
                    }
                }
            }
        }
    }
}

inline void multiply_small(const Matrix& a, const Matrix& b, const Matrix& c) {
    // Summing the lanes of each dot product must cost less than transposing b, or than the lanes that c leaves empty.
    const Index floats = a.columns * (a.real ? 1 : 2), width = c.columns * (c.real ? 1 : 2);
    const bool alike = a.real == b.real && (c.real || !a.real), is_long = floats >= W * (1 + c.rows / 2);
    if (alike && a.by_rows() && b.by_columns() && (is_long || (2 * width <= W && floats >= 2 * W))) {
        constexpr int HEIGHT = QLAYERS_REGISTERS / 8;
        if (c.rows == 1) return (c.real ? multiply_by_dots<1, false> : multiply_by_dots<1, true>)(a, b, c);
        return (c.real ? multiply_by_dots<HEIGHT, false> : multiply_by_dots<HEIGHT, true>)(a, b, c);
    }
    if (c.real) (a.real || b.real ? multiply_by_strips<1, false> : multiply_by_strips<2, false>)(a, b, c);
    else (a.real ? multiply_by_strips<1, true> : multiply_by_strips<2, true>)(a, b, c);
}

// The same on several threads, which share the longest side. Shares of the terms are summed in a fixed order.
inline void multiply_small(int threads, const Matrix& a, const Matrix& b, const Matrix& c) {
    constexpr Index LONGEST_SUM = 4096;  // in one level, to keep its accuracy
    const Index terms = a.columns, entries = c.rows * c.columns;
    if (threads > 1)
        threads = threads_for(threads, double(entries) * (terms + W) / W + double(c.rows + c.columns) * terms);
    if (terms > LONGEST_SUM || (threads > 1 && terms > 8 * std::max(c.rows, c.columns))) {
        const Index shares = round_up(ceil_div(terms, LONGEST_SUM), threads), length = ceil_div(terms, shares);
        const Scratch<float> partial(shares * entries * (c.real ? 1 : 2));
        const Matrix sums = {partial, c.real, c.rows, c.columns, entries, c.columns, 1};
        parallel(threads, ceil_div(terms, length), [&](Index share, int) {
            multiply_small(a.block(0, share * length, c.rows, length), b.block(share * length, 0, length, c.columns),
                           sums[share]);
        });
        for (Index i = 0; i < c.rows; ++i) {
            for (Index j = 0; j < c.columns; j += W) {
                Complex total = {};
                for (Index share = 0; share * length < terms; ++share) total = total + sums[share].at(i, j);
                c.put(i, j, total, c.columns - j);
            }
        }
        return;
    }
    if (threads == 1) return multiply_small(a, b, c);
    const bool tall = c.rows >= c.columns;
    const Index height = tall ? ceil_div(c.rows, threads) : c.rows;
    const Index width = tall ? c.columns : padded(ceil_div(c.columns, threads));
    parallel(threads, tall ? ceil_div(c.rows, height) : ceil_div(c.columns, width), [&](Index share, int) {
        const Index i = tall ? share * height : 0, j = tall ? 0 : share * width;
        multiply_small(a.block(i, 0, height, terms), b.block(0, j, terms, width), c.block(i, j, height, width));
    });
}
