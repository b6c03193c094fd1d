// Measuring whole matrices. tr(ρ P) is the dot product of the packed ρ and the packed projector
// P[i, j] = (x + y)[i] x[j] + (y - x)[i] y[j] of a unit vector x + iy, whose entries are made as they are needed.

// The unit vectors as columns: D rows of real parts, then D of imaginary parts.
struct Columns {
    Index dim, pitch;
    Scratch<float> memory;

    Columns(const Call& call, const Vectors& vectors)
        : dim(call.dim), pitch(padded(call.rows) | W), memory(2 * dim * pitch) {
        parallel_ranges(call.threads, ceil_div(call.rows, W), 4 * W * dim, [&](Index begin, Index end, int) {
            for (Index g = begin * W; g < end * W; g += W) {
                for (Index i = 0; i < dim; i += W) {
                    const Index height = std::min<Index>(W, dim - i);
                    Vec re[W] = {}, im[W] = {};
                    for (Index k = 0; k < std::min<Index>(W, call.rows - g); ++k) {
                        const float inverse = inverse_of(vectors.norms[g + k]);
                        const Complex value = load_complex(vectors.kets.row(g + k) + 2 * i, height);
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

inline void measure_packed(const Call& call, const Reader& packed, bool positive) {
    const Vectors vectors(call);
    const Columns columns(call, vectors);
    const auto projectors = [&](Index entry, Index first, Index count, float* target, float*) {
        const Index i = entry / call.dim, j = entry % call.dim;
        const float *const xi = columns.x(i) + first, *const yi = columns.y(i) + first;
        const float *const xj = columns.x(j) + first, *const yj = columns.y(j) + first;
        for (Index g = 0; g < count; g += W) {
            const Vec x = load(xi + g), y = load(yi + g);
            store(target + g, (x + y) * load(xj + g) + (y - x) * load(yj + g));
        }
    };
    // Rounding can leave a probability of zero just below it, where a logarithm would give NaN.
    const auto write = [&](Index state, Index first, Index count, const float* values, const float*) {
        for (Index g = 0; g < count; g += W) {
            const Vec p = load(values + g);
            store(call.result + state * call.rows + first + g, positive ? Vec(select(p < 0, Bits{}, Bits(p))) : p,
                  count - g);
        }
    };
    Product(engine_of(call), Field::real, call.batch, call.rows, call.dim * call.dim)
        .run({packed, true}, across_terms(projectors), write);
}

// Σ_g u_g P_g, packed, for each state's upstream gradient u.
inline void sum_projectors(const Call& call, const Vectors& vectors, float* target, Index pitch) {
    const Index dim = call.dim, half = padded(dim) + W;
    const Scratch<float> planar(2 * call.rows * half);
    parallel_ranges(call.threads, call.rows, 4 * dim, [&](Index begin, Index end, int) {
        for (Index g = begin; g < end; ++g) {
            float *const x = planar + 2 * g * half, *const y = x + half;
            vectors.kets(g, 0, dim, x, y);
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
    Product(engine_of(call), Field::real, call.batch, dim * dim, call.rows)
        .run(along_terms(RealRows{call.upstream, call.rows}), across_terms(projectors), IntoRealRows{target, pitch});
}

// The vectors' gradient. Each tile of the projectors' gradient is contracted with the vectors and forgotten.
inline void pull_back_projectors(const Call& call, const Vectors& vectors, const Reader& packed) {
    const Index dim = call.dim, operators = call.rows;
    if (!dim || !operators) return;
    const Columns columns(call, vectors);
    const int threads = threads_for(call.threads, double(dim) * dim * (call.batch + 16) * (operators + 32) / 32);
    const Index strip = round_up(ceil_div(operators, ceil_div(operators, 256)), NR),
                strips = ceil_div(operators, strip);
    Index parts = 1;  // of the rows i, each with sums of its own
    while (parts < dim && strips * parts < 0.9 * round_up(strips * parts, threads)) ++parts;
    const Index size = 2 * dim * columns.pitch;
    const Scratch<float> sums(parts * size);
    fill_zero(sums, parts * size);
    parallel(threads, strips * parts, [&](Index task, int) {
        const Index part = task / strips, column = task % strips * strip;
        const Index begin = part * dim / parts * dim, end = (part + 1) * dim / parts * dim;
        float *const of_x = sums + part * size + column, *const of_y = of_x + size / 2;
        const auto entries = [&](Index state, Index first, Index count, float* line, float*) {
            packed(state, begin + first, count, line, nullptr);
        };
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
        Product(engine_of(call).alone(), Field::real, end - begin, std::min(strip, operators - column), call.batch)
            .run(across_terms(entries), across_terms(RealRows{call.upstream + column, operators}), contract);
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
                for (Index k = 0; k < height; ++k)
                    store_complex(call.gradient.vectors + 2 * ((g + k) * dim + i), {re[k], im[k]}, dim - i);
            }
            vectors.kets.from(g).pull_back_all(1, height, call.gradient.vectors + 2 * g * dim);
        }
    });
}

inline void packed_forward(const Call& call) {
    const Index square = call.dim * call.dim;
    for_each_state(call, work_of_mixture(call), call.tokens, [&](Index state, Engine engine, float* spare) {
        gram(engine, prepare_mixture(call, state, engine.threads, spare), spare, call.tokens,
             call.kept + state * square);
    });
    measure_packed(call, RealRows{call.kept, square}, call.weighting != Weighting::given);
}

inline void packed_backward(const Call& call) {
    const Index square = call.dim * call.dim;
    const Vectors vectors(call);
    if (call.gradient.vectors) pull_back_projectors(call, vectors, RealRows{call.kept, square});
    if (!call.gradient.state && !call.gradient.weights) return;
    const Scratch<float> packed(call.batch * square);
    sum_projectors(call, vectors, packed, square);
    pull_back_mixtures(call, 2 * square,
                       [&](Index state, Engine engine, const Kets& kets, float* matrix, float* images) {
                           unpack(engine.threads, packed + state * square, call.dim, matrix);
                           apply(engine, matrix, 2, kets, call.tokens, images);
                       });
}

// Reads Re ρ + Im ρ, a state to a line.
struct PackingRows {
    const float* data;
    Index square;

    explicit PackingRows(const Call& call)
        : data(static_cast<const float*>(call.in.state)), square(call.dim * call.dim) {}

    void operator()(Index state, Index first, Index count, float* line, float*) const {
        const float* const source = data + 2 * (state * square + first);
        if (count < square) prefetch(source + 2 * LINES_AHEAD * square, 2 * count);
        for (Index i = 0; i < count; i += W) {
            const Complex value = load_complex(source + 2 * i, count - i);
            store(line + i, value.re + value.im);
        }
    }
};

inline void dense_forward(const Call& call) { measure_packed(call, PackingRows(call), false); }

inline void dense_backward(const Call& call) {
    const Index square = call.dim * call.dim;
    const Vectors vectors(call);
    if (call.gradient.vectors) pull_back_projectors(call, vectors, PackingRows(call));
    float* const gradient = static_cast<float*>(call.gradient.state);
    if (!gradient || !square) return;
    if (call.rows <= 32 &&
        call.batch >= 8 * call.rows) {  // a few whole projectors cost less than unpacking every state
        const Scratch<float> projectors(2 * call.rows * square + packed_floats(1, call.dim));
        const float one = 1;
        for (Index g = 0; g < call.rows; ++g)
            outer_sum(engine_of(call), vectors.kets.from(g), &one, 1, projectors + 2 * call.rows * square,
                      projectors + 2 * g * square);
        return Product(engine_of(call), Field::real, call.batch, 2 * square, call.rows)
            .run(along_terms(RealRows{call.upstream, call.rows}), across_terms(RealRows{projectors, 2 * square}),
                 IntoRealRows{gradient, 2 * square});
    }
    sum_projectors(call, vectors, gradient, 2 * square);  // each packed gradient waits in its own matrix
    for_each_state(call, 4 * square, square, [&](Index state, Engine engine, float* spare) {
        std::memcpy(spare, gradient + 2 * state * square, square * sizeof(float));
        unpack(engine.threads, spare, call.dim, gradient + 2 * state * square);
    });
}

// For a few matrices the projectors cost more than they save, so each matrix is applied to the vectors instead.

inline Index work_of_applying(const Call& call) { return call.dim * (call.dim * (2 + call.rows / 16) + 4 * call.rows); }

inline void applied_forward(const Call& call) {
    const Index operators = call.rows, floats = 2 * call.dim;
    const Vectors vectors(call);
    for_each_state(call, work_of_applying(call), 0, [&](Index state, Engine engine, float*) {
        float* const images = call.kept + state * operators * floats;
        apply(engine, static_cast<const float*>(call.in.state) + state * call.dim * floats, 1, vectors.kets, operators,
              images);
        parallel_ranges(engine.threads, operators, 2 * floats, [&](Index begin, Index end, int) {
            for (Index g = begin; g < end; ++g)
                call.result[state * operators + g] = vectors.kets.dot(g, images + g * floats);
        });
    });
}

inline void applied_backward(const Call& call) {
    const Index operators = call.rows, floats = 2 * call.dim, square = call.dim * call.dim;
    const Vectors vectors(call);
    if (float* const gradient = static_cast<float*>(call.gradient.state)) {
        for_each_state(call, work_of_applying(call), packed_floats(operators, call.dim),
                       [&](Index state, Engine engine, float* spare) {
                           outer_sum(engine, vectors.kets, call.upstream + state * operators, operators, spare,
                                     gradient + 2 * state * square);
                       });
    }
    if (!call.gradient.vectors) return;
    parallel_ranges(call.threads, operators, (call.batch + 2) * floats, [&](Index begin, Index end, int) {
        for (Index g = begin; g < end; ++g) {
            float* const gradient = call.gradient.vectors + g * floats;
            for (Index i = 0; i < floats; i += W) {
                Vec total = {};
                for (Index row = g; row < call.batch * operators; row += operators)
                    total += 2 * call.upstream[row] * load(call.kept + row * floats + i, floats - i);
                store(gradient + i, total, floats - i);
            }
            vectors.kets.from(g).pull_back_all(1, 1, gradient);
        }
    });
}
