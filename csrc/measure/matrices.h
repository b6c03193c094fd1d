// Measuring whole matrices. tr(ρ P) is the dot product of the packed ρ and the packed projector
// P[i, j] = (x + y)[i] x[j] + (y - x)[i] y[j] of a unit vector x + iy, whose entries are made as they are needed.
#pragma once

// The unit vectors as columns: D rows of real parts, then D of imaginary parts.
struct Columns {
    Index dim, pitch;
    Scratch<float> memory;

    explicit Columns(const Measurement& all) : dim(all.dim), pitch(padded(all.operators) | W), memory(2 * dim * pitch) {
        parallel_ranges(all.threads, ceil_div(all.operators, W), 4 * W * dim, [&](Index begin, Index end, int) {
            for (Index g = begin * W; g < end * W; g += W) {
                for (Index i = 0; i < dim; i += W) {
                    const Index height = std::min<Index>(W, dim - i);
                    Vec re[W] = {}, im[W] = {};
                    for (Index k = 0; k < std::min<Index>(W, all.operators - g); ++k) {
                        const float inverse = inverse_of(all.norms[g + k]);
                        const Complex value = load_complex(all.vectors.row(g + k) + 2 * i, height);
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
struct Packed {
    const float* data;
    Index first, count;
};

inline void measure_packed(const Measurement& all, const Columns& columns, Packed states) {
    const auto projectors = [&](Index entry, Index first, Index count, float* target, float*) {
        const Index i = entry / all.dim, j = entry % all.dim;
        const float *const xi = columns.x(i) + first, *const yi = columns.y(i) + first;
        const float *const xj = columns.x(j) + first, *const yj = columns.y(j) + first;
        for (Index g = 0; g < count; g += W) {
            const Vec x = load(xi + g), y = load(yi + g);
            store(target + g, (x + y) * load(xj + g) + (y - x) * load(yj + g));
        }
    };
    Product(all.engine, Field::real, states.count, all.operators, all.dim * all.dim)
        .run(along_terms(RealRows{states.data, all.dim * all.dim}), across_terms(projectors),
             IntoRealRows{all.result + states.first * all.operators, all.operators});
}

// Σ_g u_g P_g, packed, for each state's upstream gradient u.
inline void sum_projectors(const Measurement& all, float* target, Index pitch) {
    const Index dim = all.dim, half = padded(dim) + W;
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
        for_each_run(first, count, dim, [&](Index i, Index j, Index run, Index offset) {
            const float plus = x[i] + y[i], minus = y[i] - x[i];
            if (run < dim) prefetch(x + 4 * half + j, run), prefetch(y + 4 * half + j, run);
            for (Index k = 0; k < run; k += W)
                store(line + offset + k, plus * load(x + j + k) + minus * load(y + j + k));
        });
        store(line + count, Vec{});
    };
    Product(all.engine, Field::real, all.batch, dim * dim, all.operators)
        .run(along_terms(RealRows{all.upstream, all.operators}), across_terms(projectors), IntoRealRows{target, pitch});
}

// The vectors' gradient. Each tile of the projectors' gradient is contracted with the vectors and forgotten.
// for_each_piece(body) calls body with packed matrices that together cover the batch.
template <class Pieces>
void pull_back_projectors(const Measurement& all, const Pieces& for_each_piece) {
    const Index dim = all.dim, operators = all.operators;
    if (!dim || !operators) return;
    const Columns columns(all);
    const int threads = threads_for(all.threads, double(dim) * dim * (all.batch + 16) * (operators + 32) / 32);
    const Index strip = round_up(ceil_div(operators, ceil_div(operators, 256)), NR),
                strips = ceil_div(operators, strip);
    Index parts = 1;  // of the rows i, each with sums of its own
    while (parts < dim && strips * parts < 0.9 * round_up(strips * parts, threads)) ++parts;
    const Index size = 2 * dim * columns.pitch;
    const Scratch<float> sums(parts * size);
    fill_zero(sums, parts * size);
    const auto add_part = [&](Packed states, Index task) {
        const Index part = task / strips, column = task % strips * strip;
        const Index begin = part * dim / parts * dim, end = (part + 1) * dim / parts * dim;
        float *const of_x = sums + part * size + column, *const of_y = of_x + size / 2;
        const auto contract = [&](Index row, Index first, Index count, const float* pulls, const float*) {
            const Index i = (begin + row) / dim * columns.pitch + first,
                        j = (begin + row) % dim * columns.pitch + first;
            const float *const x = columns.x(0) + column, *const y = columns.y(0) + column;
            for (Index g = 0; g < count; g += W) {
                const Vec pull = load(pulls + g), xi = load(x + i + g), yi = load(y + i + g);
                const Vec xj = load(x + j + g), yj = load(y + j + g);
                add_to(of_x + i + g, pull * (xj - yj)), add_to(of_y + i + g, pull * (xj + yj));
                add_to(of_x + j + g, pull * (xi + yi)), add_to(of_y + j + g, pull * (yi - xi));
            }
        };
        Product(all.engine.alone(), Field::real, end - begin, std::min(strip, operators - column), states.count)
            .run(across_terms(RealRows{states.data + begin, dim * dim}),
                 across_terms(RealRows{all.upstream + states.first * operators + column, operators}), contract);
    };
    for_each_piece(
        [&](Packed states) { parallel(threads, strips * parts, [&](Index task, int) { add_part(states, task); }); });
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
                for (Index k = 0; k < height; ++k)
                    store_complex(all.vectors_gradient + 2 * ((g + k) * dim + i), {re[k], im[k]}, dim - i);
            }
            all.vectors.from(g).pull_back_all(1, height, all.vectors_gradient + 2 * g * dim);
        }
    });
}
