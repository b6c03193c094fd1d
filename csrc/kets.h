// Kets of any length read as unit kets, their coefficients in a mixture, and the gradients of both.

inline float scaled_dot(const float* x, float scale, const float* y, Index floats) {
    Vec even = {}, odd = {};
    Index i = 0;
    for (; i + 2 * W <= floats; i += 2 * W) {
        even += load(x + i) * scale * load(y + i);
        odd += load(x + i + W) * scale * load(y + i + W);
    }
    for (; i < floats; i += W) even += load(x + i, floats - i) * scale * load(y + i, floats - i);
    return sum(even + odd);
}

// Zero for padding and below the smallest normal number; NaN for what float32 cannot hold.
inline float norm_of(const float* x, Index floats) {
    double squares = 0;
    for (Index i = 0; i < floats; i += 2048) squares += scaled_dot(x + i, 1, x + i, std::min<Index>(2048, floats - i));
    if (squares > 1e-25 && squares < 1e37) return float(std::sqrt(squares));
    Bits any = {};
    for (Index i = 0; i < floats; i += W) any |= Bits(load(x + i, floats - i));
    if (squares == 0 && !any_above(__builtin_convertvector(Mask(any & 0x7fffffffu), Vec), 0)) return 0;
    squares = 0;  // again in double, since the squares vanished or overflowed
    for (Index i = 0; i < floats; ++i) squares += double(x[i]) * x[i];
    const double norm = std::sqrt(squares);
    return norm < FLT_MIN ? 0 : norm > FLT_MAX ? NAN : float(norm);
}

INLINE float inverse_of(float norm) { return norm == 0 ? 0 : 1 / norm; }

// A ket of norm zero is never read, so NaN under a mask goes nowhere.
struct Kets {
    const float* data;
    float* norms;
    Index dim;
    float im_sign = 1;

    const float* row(Index index) const { return data + 2 * index * dim; }
    Kets from(Index index) const { return {row(index), norms + index, dim, im_sign}; }
    Kets conjugate() const { return {data, norms, dim, -im_sign}; }

    void find_norms(int threads, Index count, const bool* mask = nullptr) const {
        parallel_ranges(threads, count, 2 * dim, [&](Index begin, Index end, int) {
            for (Index i = begin; i < end; ++i) norms[i] = mask && !mask[i] ? 0 : norm_of(row(i), 2 * dim);
        });
    }

    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        const float inverse = inverse_of(norms[line]);
        if (inverse == 0) return fill_zero(re, padded(count)), fill_zero(im, padded(count));
        ComplexRows{data, dim, inverse, im_sign * inverse}(line, first, count, re, im);
    }

    // Re <unit ket, other>.
    float dot(Index index, const float* other) const {
        return norms[index] == 0 ? 0 : scaled_dot(row(index), 1 / norms[index], other, 2 * dim);
    }

    // Turns y, the gradient of a unit ket, into that of the ket itself. `along` is dot(index, y).
    void pull_back(Index index, float* y, float along, float coefficient, float norm_gradient) const {
        const Index floats = 2 * dim;
        if (norms[index] == 0) return fill_zero(y, floats);
        const float inverse = 1 / norms[index], *const x = row(index);
        for (Index i = 0; i < floats; i += W) {
            const Vec unit = load(x + i, floats - i) * inverse, across = load(y + i, floats - i) - along * unit;
            store(y + i, across * coefficient * inverse + norm_gradient * unit, floats - i);
        }
    }

    void pull_back_all(int threads, Index count, float* gradient) const {
        parallel_ranges(threads, count, 4 * dim, [&](Index begin, Index end, int) {
            for (Index i = begin; i < end; ++i)
                pull_back(i, gradient + 2 * i * dim, dot(i, gradient + 2 * i * dim), 1, 0);
        });
    }
};

// The measurement vectors of a call.
struct Vectors {
    Scratch<float> norms;
    Kets kets;
    explicit Vectors(const Call& call) : norms(call.rows), kets{call.in.vectors, norms, call.dim * call.second_dim} {
        kets.find_norms(call.threads, call.rows);
    }
};

// Fills the coefficients of one state's tokens, and returns what their weights were divided by.
inline double weigh(const Call& call, Index state, float* coefficients) {
    const Index tokens = call.tokens;
    const float* const norms = call.norms + state * tokens;
    const float* const weights = call.in.weights ? call.in.weights + state * tokens : nullptr;
    const bool by_norm = call.weighting == Weighting::norm;
    const float peak = by_norm && tokens ? *std::max_element(norms, norms + tokens) : 0;
    double total = 0;
    for (Index l = 0; l < tokens; ++l) {
        coefficients[l] = norms[l] == 0 ? 0 : by_norm ? std::exp(norms[l] - peak) : weights ? weights[l] : 1;
        total += coefficients[l];
    }
    if (call.weighting == Weighting::given) return 1;
    const double scale = total == 0 ? 0 : 1 / total;
    for (Index l = 0; l < tokens; ++l) coefficients[l] = float(coefficients[l] * scale);
    return total;
}

// The adjoint of `weigh`. From the coefficients' gradients it stores the weights' and leaves the norms' in their place.
inline void unweigh(const Call& call, Index state, const float* coefficients, double total, float* gradients) {
    const Index tokens = call.tokens, first = state * tokens;
    double mean = 0;
    if (call.weighting != Weighting::given) {
        double mass = 0;  // one but for rounding, which would swamp the gradient when a single token dominates
        for (Index l = 0; l < tokens; ++l) mean += double(coefficients[l]) * gradients[l], mass += coefficients[l];
        mean = mass == 0 ? 0 : mean / mass;
    }
    const double scale = total == 0 ? 0 : 1 / total;
    for (Index l = 0; l < tokens; ++l) {
        const double excess = call.norms[first + l] == 0 ? 0 : gradients[l] - mean;
        if (call.gradient.weights) call.gradient.weights[first + l] = float(excess * scale);
        gradients[l] = call.weighting == Weighting::norm ? float(coefficients[l] * excess) : 0;
    }
}

inline Kets tokens_of(const Call& call) { return {static_cast<const float*>(call.in.state), call.norms, call.dim}; }

// Finishes the gradients of one mixture's kets and weights. Each row of `images` holds 2 H ψ, for the Hermitian
// upstream gradient H and the unit ket ψ, and becomes that ket's gradient. `spare` holds 3 L floats.
inline void finish_mixture(const Call& call, Index state, float* images, float* spare) {
    const Index tokens = call.tokens, floats = 2 * call.dim;
    const Kets kets = tokens_of(call).from(state * tokens);
    float *const coefficients = spare, *const along = spare + tokens, *const gradients = spare + 2 * tokens;
    const double total = weigh(call, state, coefficients);
    for (Index l = 0; l < tokens; ++l) gradients[l] = (along[l] = kets.dot(l, images + l * floats)) / 2;
    unweigh(call, state, coefficients, total, gradients);
    for (Index l = 0; call.gradient.state && l < tokens; ++l)
        kets.pull_back(l, images + l * floats, along[l], coefficients[l], gradients[l]);
}

inline Engine engine_of(const Call& call) { return {call.threads, call.bfloat16}; }

// Runs body(state, engine, spare) for each state: side by side if there are enough, else each on all threads.
inline void for_each_state(const Call& call, Index floats, Index spare_floats,
                           Callback<void(Index, Engine, float*)> body) {
    const bool few = call.batch < 0.8 * round_up(call.batch, call.threads) && floats > (1 << 18);
    const Engine engine = few ? engine_of(call) : engine_of(call).alone();
    const int threads = few ? 1 : int(std::min<Index>(call.threads, call.batch));
    if (!call.batch) return;
    const WorkerScratch spare(threads, spare_floats);
    parallel_ranges(threads, call.batch, floats, [&](Index begin, Index end, int worker) {
        for (Index state = begin; state < end; ++state) body(state, engine, spare[worker]);
    });
}
