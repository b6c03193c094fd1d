// The measurement of dense matrices.
//
// tr(ρ P) is the dot product of the packed ρ and the packed projector P[i, j] = (x + y)[i] x[j] + (y - x)[i] y[j] of a
// unit vector x + iy. The entries of P are computed as they are needed. With real vectors both matrices are symmetric,
// and only their lower triangles are multiplied.
#pragma once

#include "gemm/blocked.h"
#include "gemm/microkernel.h"
#include "kets/kets.h"
#include "measure/common.h"

// The entries of a matrix that the products run over, row by row. In a state's triangle, each entry off the diagonal
// also stands for its mirror image, and so is doubled.
struct PackedEntries {
    Index dim;
    bool triangle;

    explicit PackedEntries(const Measurement& all) : dim(all.dim), triangle(all.vectors.real) {}

    Index start(Index i) const { return triangle ? i * (i + 1) / 2 : i * dim; }
    Index count() const { return start(dim); }
    Index row_of(Index entry) const { return triangle ? Index((std::sqrt(8.0 * entry + 1) - 1) / 2) : entry / dim; }

    // Moves a state's triangle to the start of its matrix.
    void keep_triangle(float* matrix) const {
        for (Index i = 0; i < dim; ++i) {
            const float diagonal = matrix[i * dim + i];
            scale_floats(matrix + i * dim, 2, i, matrix + start(i));
            matrix[start(i) + i] = diagonal;
        }
    }

    // Fills a symmetric matrix from a triangle whose entries are not doubled.
    void expand(const float* entries, float* matrix) const {
        for (Index i = 0; i < dim; ++i)
            for (Index j = 0; j <= i; ++j) matrix[i * dim + j] = matrix[j * dim + i] = entries[start(i) + j];
    }
};

// The unit vectors as columns: `dim` rows of real parts, and then `dim` rows of imaginary parts.
struct VectorColumns {
    Index dim, pitch;
    Scratch<float> memory;

    explicit VectorColumns(const Measurement& all)
        : dim(all.dim), pitch(padded(all.operators) | W), memory(2 * dim * pitch) {
        parallel_ranges(all.threads, ceil_div(all.operators, W), 4 * W * dim, [&](Index begin, Index end, int) {
            for (Index g = begin * W; g < end * W; g += W) {
                for (Index i = 0; i < dim; i += W) {
                    const Index height = std::min<Index>(W, dim - i);
                    Vec re[W] = {}, im[W] = {};
                    for (Index k = 0; k < std::min<Index>(W, all.operators - g); ++k) {
                        const float inverse = inverse_of(all.norms[g + k]);
                        const Complex value = all.vectors.at(g + k, i);
                        re[k] = value.re * inverse, im[k] = value.im * inverse;
                    }
                    transpose(re), transpose(im);
                    for (Index k = 0; k < height; ++k) store(x(i + k) + g, re[k]), store(y(i + k) + g, im[k]);
                }
            }
        });
    }

    float* x(Index i) const { return memory + i * pitch; }
    float* y(Index i) const { return x(dim + i); }
};

// Packed matrices of the states [first, first + count).
struct PackedStates {
    const float* data;
    Index first, count;
};

inline void measure_packed(const Measurement& all, const VectorColumns& columns, PackedStates states) {
    const PackedEntries entries(all);
    const auto projectors = [&](Index entry, Index first, Index count, float* target, float*) {
        const Index i = entries.row_of(entry), j = entry - entries.start(i);
        const float *const xi = columns.x(i) + first, *const yi = columns.y(i) + first;
        const float *const xj = columns.x(j) + first, *const yj = columns.y(j) + first;
        for (Index g = 0; g < count; g += W) {
            const Vec x = load(xi + g), y = load(yi + g);
            store(target + g, entries.triangle ? x * load(xj + g) : (x + y) * load(xj + g) + (y - x) * load(yj + g));
        }
    };
    Gemm(all.engine, Field::real, states.count, all.operators, entries.count())
        .run(along_terms(RealRows{states.data, all.dim * all.dim}), across_terms(projectors),
             IntoRealRows{all.result + states.first * all.operators, all.operators});
}

// Computes Σ_g u_g P_g in packed form, for each state's upstream gradient u.
inline void sum_projectors(const Measurement& all, float* target, Index pitch) {
    const Index dim = all.dim, half = padded(dim) + W;
    const PackedEntries entries(all);
    const Scratch<float> planar(2 * all.operators * half);
    parallel_ranges(all.threads, all.operators, 4 * dim, [&](Index begin, Index end, int) {
        for (Index g = begin; g < end; ++g) {
            float *const x = planar + 2 * g * half, *const y = x + half;
            all.vectors(g, 0, dim, x, y);
            store(x + half - W, Vec{}), store(y + half - W, Vec{});
        }
    });
    const auto projectors = [&](Index g, Index first, Index count, float* line, float*) {
        const float *const x = planar + 2 * g * half, *const y = x + half;
        for (Index i = count ? entries.row_of(first) : 0, offset = 0; offset < count; ++i) {
            const Index j = first + offset - entries.start(i),
                        run = std::min(entries.start(i + 1) - first, count) - offset;
            if (run < dim) prefetch(x + 4 * half + j, run), prefetch(y + 4 * half + j, entries.triangle ? 0 : run);
            const float plus = entries.triangle ? x[i] : x[i] + y[i], minus = entries.triangle ? 0 : y[i] - x[i];
            for (Index k = 0; k < run; k += W) {
                const Vec own = plus * load(x + j + k);
                store(line + offset + k, entries.triangle ? own : own + minus * load(y + j + k));
            }
            offset += run;
        }
        store(line + count, Vec{});
    };
    Gemm(all.engine, Field::real, all.batch, entries.count(), all.operators)
        .run(along_terms(RealRows{all.upstream, all.operators}), across_terms(projectors), IntoRealRows{target, pitch});
}

// Computes the gradient of the vectors. Each tile of the projectors' gradient is contracted with the vectors at once,
// and is never stored. for_each_piece(body) must call body with packed matrices that together cover the batch.
template <class Pieces>
void pull_back_projectors(const Measurement& all, const Pieces& for_each_piece) {
    const Index dim = all.dim, operators = all.operators;
    if (!dim || !operators) return;
    const VectorColumns columns(all);
    const PackedEntries entries(all);
    const int threads = threads_for(all.threads, double(dim) * dim * (all.batch + 16) * (operators + 32) / 32);
    const Index strip = round_up(ceil_div(operators, ceil_div(operators, 256)), NR),
                strips = ceil_div(operators, strip);
    Index parts = 1;  // the entries are split into parts, each with its own sums
    while (parts < dim && strips * parts < 0.9 * round_up(strips * parts, threads)) ++parts;
    const Index size = 2 * dim * columns.pitch;
    const Scratch<float> sums(parts * size);
    fill_zero(sums, parts * size);
    const auto add_part = [&](PackedStates states, Index task) {
        const Index part = task / strips, column = task % strips * strip;
        const Index begin = part * entries.count() / parts, end = (part + 1) * entries.count() / parts;
        float *const of_x = sums + part * size + column, *const of_y = of_x + size / 2;
        const auto contract = [&](Index row, Index first, Index count, const float* grads, const float*) {
            const Index down = entries.row_of(begin + row), i = down * columns.pitch + first;
            const Index j = (begin + row - entries.start(down)) * columns.pitch + first;
            const float *const x = columns.x(0) + column, *const y = columns.y(0) + column;
            for (Index g = 0; entries.triangle && g < count; g += W) {
                const Vec grad = load(grads + g);
                add_to(of_x + i + g, grad * load(x + j + g)), add_to(of_x + j + g, grad * load(x + i + g));
            }
            for (Index g = 0; !entries.triangle && g < count; g += W) {
                const Vec grad = load(grads + g), xi = load(x + i + g), yi = load(y + i + g);
                const Vec xj = load(x + j + g), yj = load(y + j + g);
                add_to(of_x + i + g, grad * (xj - yj)), add_to(of_y + i + g, grad * (xj + yj));
                add_to(of_x + j + g, grad * (xi + yi)), add_to(of_y + j + g, grad * (yi - xi));
            }
        };
        Gemm(all.engine.alone(), Field::real, end - begin, std::min(strip, operators - column), states.count)
            .run(across_terms(RealRows{states.data + begin, dim * dim}),
                 across_terms(RealRows{all.upstream + states.first * operators + column, operators}), contract);
    };
    for_each_piece([&](PackedStates states) {
        parallel(threads, strips * parts, [&](Index task, int) { add_part(states, task); });
    });
    parallel_ranges(threads, ceil_div(operators, W), 4 * W * dim * parts, [&](Index begin, Index end, int) {
        for (Index g = begin * W; g < end * W; g += W) {
            const Index height = std::min<Index>(W, operators - g);
            for (Index i = 0; i < dim; i += W) {
                Vec re[W] = {}, im[W] = {};
                for (Index part = 0; part < parts; ++part) {
                    for (Index k = 0; k < std::min<Index>(W, dim - i); ++k) {
                        const float* const source = sums + part * size + (i + k) * columns.pitch + g;
                        re[k] += load(source), im[k] += load(source + size / 2);
                    }
                }
                transpose(re), transpose(im);
                for (Index k = 0; k < height; ++k) all.vectors.put(all.vectors_gradient, g + k, i, {re[k], im[k]});
            }
            all.vectors.from(g).pull_back_all(1, height, all.vectors_gradient + g * all.vectors.floats());
        }
    });
}
