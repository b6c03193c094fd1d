// Density matrices from kets, and back. A Hermitian matrix is computed packed, as the one real matrix S = Re + Im:
// its symmetric part is Re and the rest is Im.

// S = Σ c [(x + y) xᵀ + (y - x) yᵀ] over unit kets x + iy: one real product, half the work of the complex one.
inline void gram(Engine engine, const Kets& kets, const float* coefficients, Index count, float* packed) {
    // Line 2l stands for the first term of ket l and line 2l + 1 for the second.
    const auto blend = [&](Index line, Index first, Index n, float* target, float of_re, float of_im) {
        const float inverse = inverse_of(kets.norms[line / 2]), *const ket = kets.row(line / 2) + 2 * first;
        if (inverse == 0) return fill_zero(target, padded(n));
        for (Index i = 0; i < n; i += W) {
            const Complex value = load_complex(ket + 2 * i, n - i);
            store(target + i, value.re * inverse * of_re + value.im * inverse * of_im);
        }
    };
    const auto left = [&](Index line, Index first, Index n, float* target, float*) {
        const float c = coefficients[line / 2];
        blend(line, first, n, target, line % 2 ? -c : c, c);
    };
    const auto right = [&](Index line, Index first, Index n, float* target, float*) {
        blend(line, first, n, target, line % 2 ? 0 : 1, line % 2 ? 1 : 0);
    };
    Product(engine, Field::real, kets.dim, kets.dim, 2 * count)
        .run(across_terms(left), across_terms(right), IntoRealRows{packed, kets.dim});
}

// Runs body(top, left, height, width) over the W by W squares of a matrix.
template <class Body>
void for_each_square(int threads, Index dim, const Body& body) {
    parallel_ranges(threads, ceil_div(dim, W), 3 * W * dim, [&](Index begin, Index end, int) {
        for (Index top = begin * W; top < end * W; top += W) {
            for (Index left = 0; left < dim; left += W) {
                if (top + W <= dim && left + W <= dim) body(top, left, Index(W), Index(W));
                else body(top, left, std::min<Index>(W, dim - top), std::min<Index>(W, dim - left));
            }
        }
    });
}

inline void unpack(int threads, const float* packed, Index dim, float* matrix) {
    for_each_square(threads, dim, [=](Index top, Index left, Index height, Index width) __attribute__((always_inline)) {
        Vec mirror[W];
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) mirror[i] = i < width ? load(packed + (left + i) * dim + top, height) : Vec{};
        transpose(mirror);
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) {
            if (i >= height) break;
            const Index at = (top + i) * dim + left;
            const Vec own = load(packed + at, width);
            store_complex(matrix + 2 * at, {(own + mirror[i]) * 0.5f, (own - mirror[i]) * 0.5f}, width);
        }
    });
}

// U + U†.
inline void add_adjoint(int threads, const float* matrix, Index dim, float* target) {
    for_each_square(threads, dim, [=](Index top, Index left, Index height, Index width) __attribute__((always_inline)) {
        Vec re[W], im[W];
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) {
            const float* const source = matrix + 2 * ((left + i) * dim + top);
            prefetch(source + 4 * W * dim, 2 * W);
            const Complex value = i < width ? load_complex(source, height) : Complex{};
            re[i] = value.re, im[i] = value.im;
        }
        transpose(re), transpose(im);
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) {
            if (i >= height) break;
            const Index at = 2 * ((top + i) * dim + left);
            prefetch(matrix + at + 8 * W, 2 * W);
            const Complex own = load_complex(matrix + at, width);
            store_complex(target + at, {own.re + re[i], own.im - im[i]}, width);
        }
    });
}

// Each row of `images` becomes `scale` times the Hermitian matrix applied to a unit ket.
inline void apply(Engine engine, const float* hermitian, float scale, const Kets& kets, Index count, float* images) {
    Product(engine, Field::complex, count, kets.dim, kets.dim)
        .run(along_terms(kets), across_terms(ComplexRows{hermitian, kets.dim, scale, -scale}), IntoComplexRows{images, kets.dim});
}

inline Index work_of_mixture(const Call& call) { return call.dim * (call.dim * (2 + call.tokens / 16) + 4 * call.tokens); }

// One state's packed density matrix. `spare` holds L floats.
inline void pack_mixture(const Call& call, Index state, Engine engine, float* spare, float* packed) {
    const Index first = state * call.tokens;
    const Kets kets = tokens_of(call).from(first);
    kets.find_norms(engine.threads, call.tokens, call.in.mask ? call.in.mask + first : nullptr);
    weigh(call, state, spare);
    gram(engine, kets, spare, call.tokens, packed);
}

// The gradients of all kets and weights. make(state, threads, matrix) gives each state's Hermitian upstream gradient,
// times 2 / scale.
inline void pull_back_mixtures(const Call& call, float scale, Callback<void(Index, int, float*)> make) {
    const Index tokens = call.tokens, floats = 2 * tokens * call.dim, square = 2 * call.dim * call.dim;
    float* const gradient = static_cast<float*>(call.gradient.state);
    const Index spare_floats = square + 3 * tokens + (gradient ? 0 : floats);
    for_each_state(call, work_of_mixture(call), spare_floats, [&](Index state, Engine engine, float* spare) {
        float* const images = gradient ? gradient + state * floats : spare + square + 3 * tokens;
        make(state, engine.threads, spare);
        apply(engine, spare, scale, tokens_of(call).from(state * tokens), tokens, images);
        finish_mixture(call, state, images, spare + square);
    });
}

inline void density_forward(const Call& call) {
    const Index square = call.dim * call.dim;
    for_each_state(call, work_of_mixture(call), square + call.tokens, [&](Index state, Engine engine, float* spare) {
        pack_mixture(call, state, engine, spare + square, spare);
        unpack(engine.threads, spare, call.dim, call.result + 2 * state * square);
    });
}

inline void density_backward(const Call& call) {
    pull_back_mixtures(call, 1, [&](Index state, int threads, float* matrix) {
        add_adjoint(threads, call.upstream + 2 * state * call.dim * call.dim, call.dim, matrix);
    });
}
