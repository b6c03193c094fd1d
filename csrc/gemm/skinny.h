// Products of a large matrix with a few kets. Memory traffic dominates these, so the matrix is streamed once and never
// transposed.
#pragma once

#include "kets/kets.h"

constexpr Index SKINNY = 7;
inline bool is_skinny(Index count, Index dim) { return count <= SKINNY && dim >= 2 * W; }

// matrix = Σ c ψ ψ† over the unit kets ψ = x + iy.
inline void outer_sum_skinny(int threads, const Kets& kets, const float* coefficients, Index count, float* matrix) {
    const Index dim = kets.dim;
    // Row i is Σ c x[i] conj(ψ) + c y[i] i conj(ψ), which is a real combination of two interleaved lines for each ket.
    constexpr int HEIGHT = 4;
    const Index pitch = 2 * padded(dim);
    const Scratch<float> lines(2 * count * pitch);
    for (Index l = 0; l < count; ++l) {
        const float inverse = inverse_of(kets.norms[l]);
        for (Index j = 0; j < dim; j += W) {
            const Complex z = inverse == 0 ? Complex{} : kets.at(l, j);
            store_complex(lines + 2 * l * pitch + 2 * j, {z.re * inverse, -z.im * inverse}, W);
            store_complex(lines + (2 * l + 1) * pitch + 2 * j, {z.im * inverse, z.re * inverse}, W);
        }
    }
    parallel_ranges(threads, ceil_div(dim, HEIGHT), 2 * HEIGHT * dim, [&](Index begin, Index end, int) {
        for (Index top = begin * HEIGHT; top < end * HEIGHT; top += HEIGHT) {
            const Index height = std::min<Index>(HEIGHT, dim - top);
            float factors[2 * SKINNY][HEIGHT] = {};
            for (Index k = 0; k < 2 * count; ++k)
                for (Index i = 0; i < height; ++i)
                    factors[k][i] = coefficients[k / 2] * lines[k * pitch + 2 * (top + i)];
            for (Index j = 0; j < 2 * dim; j += 2 * W) {
                Vec low[HEIGHT] = {}, high[HEIGHT] = {};
                for (Index k = 0; k < 2 * count; ++k) {
                    const Vec first = load(lines + k * pitch + j), second = load(lines + k * pitch + j + W);
#pragma GCC unroll 4
                    for (int i = 0; i < HEIGHT; ++i) low[i] += factors[k][i] * first, high[i] += factors[k][i] * second;
                }
#pragma GCC unroll 4
                for (int i = 0; i < HEIGHT; ++i) {
                    if (i >= height) break;
                    float* const target = matrix + 2 * (top + i) * dim + j;
                    store(target, low[i], 2 * dim - j);
                    if (2 * dim - j > W) store(target + W, high[i], 2 * dim - j - W);
                }
            }
            // The diagonal is real, but fused multiply-adds leave a rounding error there.
            for (Index i = top; i < top + height; ++i) matrix[2 * (i * dim + i) + 1] = 0;
        }
    });
}

// Each row of `images` becomes `scale` times U + U† applied to a unit ket. Each row of U is read once for both terms.
inline void apply_skinny(int threads, const float* matrix, float scale, const Kets& kets, Index count, float* images) {
    constexpr int HEIGHT = QLAYERS_REGISTERS / 8;
    const Index dim = kets.dim, half = padded(dim), size = 2 * count * half;
    const Index bands = threads_for(threads, 2.0 * dim * dim), band = round_up(ceil_div(dim, bands), HEIGHT);
    const Scratch<float> units(size), sums(bands * size);
    fill_zero(units, kets.real ? size : 0);
    for (Index l = 0; l < count; ++l) kets(l, 0, dim, units + 2 * l * half, units + (2 * l + 1) * half);
    fill_zero(sums, bands * size);
    parallel(threads, bands, [&](Index index, int) {
        for (Index top = index * band; top < std::min(dim, (index + 1) * band); top += HEIGHT) {
            for (Index l = 0; l < count; ++l) {
                const float *const x = units + 2 * l * half, *const y = x + half;
                float *const re = sums + index * size + 2 * l * half, *const im = re + half;
                const float* rows[HEIGHT];
                Complex entries[HEIGHT], dots[HEIGHT] = {};
#pragma GCC unroll 4
                for (int i = 0; i < HEIGHT; ++i) {  // past the last row, x and y are zero padding
                    rows[i] = matrix + 2 * std::min(top + i, dim - 1) * dim;
                    entries[i] = {splat(x[top + i]), splat(y[top + i])};
                }
                // The next rows are prefetched while these are in use, one share with each ket.
                const float* ahead = rows[0] + 2 * HEIGHT * dim + l * (2 * HEIGHT * dim / count);
                const Index ahead_step = ceil_div(2 * HEIGHT * W, count);
                for (Index j = 0; j < dim; j += W, ahead += ahead_step) {
                    prefetch(ahead, ahead_step);
                    const Complex ket = {load(x + j), load(y + j)};
                    Complex column = {};
#pragma GCC unroll 4
                    for (int i = 0; i < HEIGHT; ++i) {
                        const Complex u = load_complex(rows[i] + 2 * j, dim - j);
                        add_product(dots[i], u, ket), add_product(column, conjugate(u), entries[i]);
                    }
                    add_to(re + j, column.re), add_to(im + j, column.im);
                }
#pragma GCC unroll 4
                for (int i = 0; i < HEIGHT; ++i) re[top + i] += sum(dots[i].re), im[top + i] += sum(dots[i].im);
            }
        }
    });
    for (Index l = 0; l < count; ++l) {
        for (Index j = 0; j < dim; j += W) {
            Complex total = {};
            for (const float* re = sums + 2 * l * half + j; re < sums + bands * size; re += size)
                total.re += load(re), total.im += load(re + half);
            if (kets.real) store(images + l * dim + j, total.re * scale, dim - j);
            else store_complex(images + 2 * (l * dim + j), {total.re * scale, total.im * scale}, dim - j);
        }
    }
}
