// The factored Born rule, p = Σ_l c_l |<v|ψ_l>|², for kets and for Kronecker products of two. A token's amplitudes
// are kept as G real parts followed by G imaginary parts.

// Null coefficients are ones.
inline void born(const Call& call, const Reader& unit_kets, const float* coefficients) {
    const Index tokens = call.tokens, count = call.batch * tokens, operators = call.rows;
    if (!tokens) return fill_zero(call.result, call.batch * operators);
    const Vectors vectors(call);
    const Product product(engine_of(call), Field::complex, count, operators, vectors.kets.dim);
    // A state that began in an earlier band is summed apart, so that no two threads add to the same row.
    const Index band = product.band(), bands = tokens > 1 && operators ? ceil_div(count, band) : 0;
    const Scratch<float> carried(bands * operators);
    const auto square_and_sum = [&](Index token, Index first, Index n, const float* re, const float* im) {
        const Index state = token / tokens, band_start = token / band * band;
        const bool fresh = token == state * tokens || token == band_start;
        float* const total =
            (state * tokens < band_start ? carried + token / band * operators : call.result + state * operators) +
            first;
        float* const kept = call.kept ? call.kept + 2 * token * operators + first : nullptr;
        const float coefficient = coefficients ? coefficients[token] : 1;
        for (Index i = 0; i < n; i += W) {
            const Vec x = load(re + i), y = load(im + i);
            if (kept) store(kept + i, x, n - i), store(kept + operators + i, y, n - i);
            store(total + i, (fresh ? Vec{} : load(total + i, n - i)) + coefficient * (x * x + y * y), n - i);
        }
    };
    product.run({unit_kets, true}, along_terms(vectors.kets.conjugate()), square_and_sum);
    for (Index index = 1; index < bands; ++index) {
        if (index * band % tokens == 0) continue;
        float* const total = call.result + index * band / tokens * operators;
        for (Index i = 0; i < operators; i += W) {
            const Index n = operators - i;
            store(total + i, load(total + i, n) + load(carried + index * operators + i, n), n);
        }
    }
}

// Reads 2 c u <v|ψ> for the upstream gradient u, a token to a line.
struct AmplitudeGradients {
    const Call& call;
    const float* coefficients;
    float im_sign;
    Index offset = 0;

    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        const Index token = offset + line, operators = call.rows;
        const float* const kept = call.kept + 2 * token * operators + first;
        const float* const upstream = call.upstream + token / call.tokens * operators + first;
        const float factor = coefficients ? 2 * coefficients[token] : 2, sign = im_sign;
        if (count < operators)
            for (Index part = 0; part < 2; ++part) prefetch(kept + (2 * LINES_AHEAD + part) * operators, count);
        for (Index i = 0; i < count; i += W) {
            const Vec pull = factor * load(upstream + i, count - i);
            store(re + i, pull * load(kept + i, count - i));
            store(im + i, sign * pull * load(kept + operators + i, count - i));
        }
    }
};

inline void pull_back_vectors(const Call& call, const Vectors& vectors, const Reader& unit_kets,
                              const float* coefficients) {
    const Index dim = vectors.kets.dim;
    Product(engine_of(call), Field::complex, call.rows, dim, call.batch * call.tokens)
        .run(across_terms(AmplitudeGradients{call, coefficients, -1}), {unit_kets, false},
             IntoComplexRows{call.gradient.vectors, dim});
    vectors.kets.pull_back_all(call.threads, call.rows, call.gradient.vectors);
}

inline void weigh_all(const Call& call, float* coefficients) {
    parallel_ranges(call.threads, call.batch, 16 * call.tokens, [&](Index begin, Index end, int) {
        for (Index state = begin; state < end; ++state) weigh(call, state, coefficients + state * call.tokens);
    });
}

inline void factored_forward(const Call& call) {
    const Kets kets = tokens_of(call);
    const Scratch<float> coefficients(call.batch * call.tokens);
    kets.find_norms(call.threads, call.batch * call.tokens, call.in.mask);
    weigh_all(call, coefficients);
    born(call, kets, coefficients);
}

// The weights' gradients, and each token's coefficient and norm gradient, from the amplitudes alone.
inline void pull_back_coefficients(const Call& call, float* coefficients, float* norm_gradients) {
    const Index tokens = call.tokens, operators = call.rows;
    for_each_state(call, 2 * tokens * (operators + W), 0, [&](Index state, Engine, float*) {
        const Index first = state * tokens;
        for (Index token = first; token < first + tokens; ++token) {
            const float* const kept = call.kept + 2 * token * operators;
            Vec total = {};
            for (Index i = 0; i < operators; i += W) {
                const Vec x = load(kept + i, operators - i), y = load(kept + operators + i, operators - i);
                total += load(call.upstream + state * operators + i, operators - i) * (x * x + y * y);
            }
            norm_gradients[token] = sum(total);
        }
        unweigh(call, state, coefficients + first, weigh(call, state, coefficients + first), norm_gradients + first);
    });
}

inline void factored_backward(const Call& call) {
    const Index tokens = call.tokens, count = call.batch * tokens, dim = call.dim;
    const Vectors vectors(call);
    const Scratch<float> coefficients(count);
    if (float* const gradient = static_cast<float*>(call.gradient.state)) {
        Product(engine_of(call), Field::complex, count, dim, call.rows)
            .run(along_terms(AmplitudeGradients{call, nullptr, 1}), across_terms(vectors.kets),
                 IntoComplexRows{gradient, dim});
        for_each_state(call, 4 * tokens * dim, 3 * tokens, [&](Index state, Engine, float* spare) {
            finish_mixture(call, state, gradient + 2 * state * tokens * dim, spare);
        });
    } else if (call.gradient.weights) {  // frozen kets need no product
        pull_back_coefficients(call, coefficients, Scratch<float>(count));
    }
    if (!call.gradient.vectors) return;
    weigh_all(call, coefficients);
    pull_back_vectors(call, vectors, tokens_of(call), coefficients);
}

// Reads unit(a) ⊗ unit(b), which is never stored.
struct Kronecker {
    Kets a, b;

    explicit Kronecker(const Call& call)
        : a(tokens_of(call)), b{static_cast<const float*>(call.in.second), call.norms + call.batch, call.second_dim} {}

    // Runs body(i, j, n, offset, unit a_i, unit b_j...) over vectors of the elements [first, first + count) of a line.
    template <class Body>
    INLINE void for_each_vector(Index line, Index first, Index count, const Body& body) const {
        const float a_scale = inverse_of(a.norms[line]), b_scale = inverse_of(b.norms[line]);
        const float *const a_row = a.row(line), *const b_row = b.row(line);
        for_each_run(first, count, b.dim,
                     [&](Index i, Index j, Index run, Index offset) __attribute__((always_inline)) {
                         const Complex x = {splat(a_row[2 * i] * a_scale), splat(a_row[2 * i + 1] * a_scale)};
                         for (Index k = 0; k < run; k += W) {
                             const Complex y = load_complex(b_row + 2 * (j + k), run - k);
                             body(i, j + k, run - k, offset + k, x, Complex{y.re * b_scale, y.im * b_scale});
                         }
                     });
    }

    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        for_each_vector(line, first, count, [=](Index, Index, Index, Index offset, Complex x, Complex y) {
            store(re + offset, x.re * y.re - x.im * y.im), store(im + offset, x.re * y.im + x.im * y.re);
        });
        store(re + count, Vec{}), store(im + count, Vec{});
    }
};

inline void pair_forward(const Call& call) {
    const Kronecker joint(call);
    joint.a.find_norms(call.threads, call.batch), joint.b.find_norms(call.threads, call.batch);
    born(call, joint, nullptr);
}

// The gradient of the joint kets of rows [begin, end), contracted with each factor as it is computed.
inline void pull_back_factors(const Call& call, const Vectors& vectors, Index begin, Index end) {
    const Kronecker joint(call);
    const Index count = end - begin, a_floats = 2 * call.dim, pitch = padded(call.second_dim) + W;
    const Scratch<float> of_a(count * a_floats), of_b(count * 2 * pitch);
    fill_zero(of_a, count * a_floats), fill_zero(of_b, count * 2 * pitch);
    const auto contract = [&](Index row, Index first, Index n, const float* re, const float* im) {
        float *const a = of_a + row * a_floats, *const b = of_b + row * 2 * pitch;
        Complex total = {};
        joint.for_each_vector(
            begin + row, first, n, [&](Index i, Index j, Index left, Index offset, Complex x, Complex y) {
                const Complex pull = {load(re + offset, left), load(im + offset, left)};
                total.re += pull.re * y.re + pull.im * y.im, total.im += pull.im * y.re - pull.re * y.im;
                add_to(b + j, pull.re * x.re + pull.im * x.im), add_to(b + pitch + j, pull.im * x.re - pull.re * x.im);
                if (left > W) return;
                a[2 * i] += sum(total.re), a[2 * i + 1] += sum(total.im);
                total = Complex{};
            });
    };
    Product(engine_of(call).alone(), Field::complex, count, vectors.kets.dim, call.rows)
        .run(along_terms(AmplitudeGradients{call, nullptr, 1, begin}), across_terms(vectors.kets), contract);
    if (call.gradient.state && a_floats) {
        float* const gradient = static_cast<float*>(call.gradient.state) + begin * a_floats;
        std::memcpy(gradient, of_a, count * a_floats * sizeof(float));
        joint.a.from(begin).pull_back_all(1, count, gradient);
    }
    if (call.gradient.second) {
        float* const gradient = static_cast<float*>(call.gradient.second) + 2 * begin * call.second_dim;
        for (Index row = 0; row < count; ++row)
            IntoComplexRows{gradient, call.second_dim}(row, 0, call.second_dim, of_b + 2 * row * pitch,
                                                       of_b + (2 * row + 1) * pitch);
        joint.b.from(begin).pull_back_all(1, count, gradient);
    }
}

inline void pair_backward(const Call& call) {
    const Vectors vectors(call);
    if (call.batch && (call.gradient.state || call.gradient.second)) {
        const int threads = threads_for(call.threads, double(call.batch) * vectors.kets.dim * (4 + call.rows / 8));
        const Index band = ceil_div(call.batch, round_up(ceil_div(call.batch, 6 * MC), threads));
        parallel(threads, ceil_div(call.batch, band), [&](Index index, int) {
            pull_back_factors(call, vectors, index * band, std::min(call.batch, (index + 1) * band));
        });
    }
    if (call.gradient.vectors) pull_back_vectors(call, vectors, Kronecker(call), nullptr);
}
