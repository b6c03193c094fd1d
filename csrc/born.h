// The factored Born rule, p = Σ_l c_l |<v|ψ_l>|², for any unit kets. A token's amplitudes
// are kept as G real parts followed by G imaginary parts.

struct Born : Measurement {
    const Index tokens;
    float* const amplitudes = call.buffer("amplitudes");

    Born(const Call& call, Index tokens, Index dim) : Measurement(call, dim), tokens(tokens) {}
};

// Null coefficients are ones.
inline void apply_born_rule(const Born& born, const Reader& unit_kets, const float* coefficients) {
    const Index tokens = born.tokens, count = born.batch * tokens, operators = born.operators;
    if (!tokens) return fill_zero(born.result, born.batch * operators);
    const Product product(born.engine, Field::complex, count, operators, born.dim);
    // A state that began in an earlier band is summed apart, so that no two threads add to the same row.
    const Index band = product.band(), bands = tokens > 1 && operators ? ceil_div(count, band) : 0;
    const Scratch<float> carried(bands * operators);
    const auto square_and_sum = [&](Index token, Index first, Index n, const float* re, const float* im) {
        const Index state = token / tokens, band_start = token / band * band;
        const bool fresh = token == state * tokens || token == band_start;
        float* const total =
            (state * tokens < band_start ? carried + token / band * operators : born.result + state * operators) +
            first;
        float* const kept = born.amplitudes ? born.amplitudes + 2 * token * operators + first : nullptr;
        const float coefficient = coefficients ? coefficients[token] : 1;
        for (Index i = 0; i < n; i += W) {
            const Vec x = load(re + i), y = load(im + i);
            if (kept) store(kept + i, x, n - i), store(kept + operators + i, y, n - i);
            store(total + i, (fresh ? Vec{} : load(total + i, n - i)) + coefficient * (x * x + y * y), n - i);
        }
    };
    product.run({unit_kets, true}, along_terms(born.vectors.conjugate()), square_and_sum);
    for (Index index = 1; index < bands; ++index) {
        if (index * band % tokens == 0) continue;
        float* const total = born.result + index * band / tokens * operators;
        for (Index i = 0; i < operators; i += W) {
            const Index n = operators - i;
            store(total + i, load(total + i, n) + load(carried + index * operators + i, n), n);
        }
    }
}

// Reads 2 c u <v|ψ> for the upstream gradient u, a token to a line.
struct AmplitudeGradients {
    const Born& born;
    const float* coefficients;
    float im_sign;
    Index offset = 0;

    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        const Index token = offset + line, operators = born.operators;
        const float* const kept = born.amplitudes + 2 * token * operators + first;
        const float* const upstream = born.upstream + token / born.tokens * operators + first;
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

inline void pull_back_vectors(const Born& born, const Reader& unit_kets, const float* coefficients) {
    const Index dim = born.dim;
    Product(born.engine, Field::complex, born.operators, dim, born.batch * born.tokens)
        .run(across_terms(AmplitudeGradients{born, coefficients, -1}), {unit_kets, false},
             IntoComplexRows{born.vectors_gradient, dim});
    born.vectors.pull_back_all(born.threads, born.operators, born.vectors_gradient);
}

// The weights' gradients, and each token's coefficient and norm gradient, from the amplitudes alone.
inline void pull_back_coefficients(const Born& born, const Mixture& mixture, float* coefficients,
                                   float* norm_gradients) {
    const Index tokens = born.tokens, operators = born.operators;
    for_each_state(born, 2 * tokens * (operators + W), 0, [&](Index state, Engine, float*) {
        const Index first = state * tokens;
        for (Index token = first; token < first + tokens; ++token) {
            const float* const kept = born.amplitudes + 2 * token * operators;
            Vec total = {};
            for (Index i = 0; i < operators; i += W) {
                const Vec x = load(kept + i, operators - i), y = load(kept + operators + i, operators - i);
                total += load(born.upstream + state * operators + i, operators - i) * (x * x + y * y);
            }
            norm_gradients[token] = sum(total);
        }
        mixture.unweigh(state, coefficients + first, mixture.weigh(state, coefficients + first),
                        norm_gradients + first);
    });
}
