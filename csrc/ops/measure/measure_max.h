// The largest probability over each state's tokens. A token wins if `reaches` says that it was at least as large as
// all before it, and it does not lie before the `leaders` entry, where the maximum first rose to its final value.
struct Peak : Measurement {
    const Index tokens = call.size("tokens"), count = batch * tokens, first_dim = call.size("dim");
    const bool* const mask = call.operand<bool>("mask");
    const float *const first = call.operand("first"), *const second = call.operand("second");
    const Index second_dim = second ? call.size("second_dim") : 1;
    unsigned char* const reaches = call.buffer<unsigned char>("reaches");
    float* const leaders = call.buffer("leaders");  // it holds int32
    float gate_norm = 1;
    const Kets gate = {call.operand("gate"), &gate_norm, dim};

    explicit Peak(const Call& call)
        : Measurement(call, call.size("dim") * (call.operand("second") ? call.size("second_dim") : 1)) {
        if (gate.data) gate.find_norms(1, 1);
    }

    // A token's factors, and their product with the gate, as kets of one row each.
    struct Token {
        float norms[3];
        Kets a, b, joint;
    };

    // Calls body(i, j, n, unit a_i, unit b_j..., unit gate_ij...).
    template <class Body>
    INLINE void for_each_vector(const Token& token, const Body& body) const {
        const float a_scale = inverse_of(token.norms[0]), b_scale = inverse_of(token.norms[1]);
        const float gate_scale = inverse_of(gate_norm);
        for (Index j = 0; j < second_dim; j += W) {
            const Index n = second_dim - j;
            const Complex y = token.b.at(0, j) * b_scale;
            for (Index i = 0; i < first_dim; ++i) {
                const Complex x = {splat(token.a.data[2 * i] * a_scale), splat(token.a.data[2 * i + 1] * a_scale)};
                body(i, j, n, x, y,
                     gate.data ? load_complex(gate.data + 2 * (i * second_dim + j), n) * gate_scale
                               : Complex{splat(1), Vec{}});
            }
        }
    }

    // A product is formed in `spare`, which holds 2 D floats.
    void read(Index index, float* spare, Token& token) const {
        token.a = {first + 2 * index * first_dim, token.norms, first_dim};
        token.norms[0] = token.norms[2] = norm_of(token.a.data, 2 * first_dim);
        token.joint = {second ? spare : token.a.data, token.norms + 2, dim};
        if (!second) return;
        token.b = {second + 2 * index * second_dim, token.norms + 1, second_dim};
        token.norms[1] = norm_of(token.b.data, 2 * second_dim);
        for_each_vector(token, [&](Index i, Index j, Index n, Complex x, Complex y, Complex g) {
            store_complex(spare + 2 * (i * second_dim + j), x * y * g, n);
        });
        token.norms[2] = norm_of(spare, 2 * dim);
    }
};

inline void raise_peaks(const Peak& all, Index token, const float* probabilities) {
    const Index operators = all.operators, at = token / all.tokens * operators;
    const Bits position = Bits{} + std::uint32_t(token % all.tokens);
    for (Index g = 0; g < operators; g += W) {
        const Index n = operators - g;
        const Vec raw = load(probabilities + g), p = Vec(select(raw > 1, Bits(splat(1)), Bits(raw)));
        const Vec peak = load(all.result + at + g, n);
        const Mask rises = (p > peak) | (p != p);
        store(all.result + at + g, Vec(select(rises, Bits(p), Bits(peak))), n);
        if (!all.reaches) continue;
        store(all.leaders + at + g, Vec(select(rises, position, Bits(load(all.leaders + at + g, n)))), n);
        const Bytes flags = __builtin_convertvector(rises | ((p == peak) & (p > 0)), Bytes);
        if (n >= W) std::memcpy(all.reaches + token * operators + g, &flags, W);
        else std::memcpy(all.reaches + token * operators + g, &flags, n);
    }
}

inline void forward(const Call& call) {
    const Peak all(call);
    const Index dim = all.dim, operators = all.operators, pitch = padded(operators), tokens = all.tokens;
    fill_zero(all.result, all.batch * operators);
    if (all.reaches) std::memset(all.reaches, 0, all.count * operators), fill_zero(all.leaders, all.batch * operators);
    if (!all.count) return;
    // Tokens go through the product a chunk at a time, and only a chunk's probabilities ever exist.
    const Index chunk = std::min(all.count, (dim + operators > 1024 ? 6 : 3) * MC);
    const Index states = std::max<Index>(1, std::min(2 * chunk / tokens, ceil_div(all.batch, all.threads)));
    Pass groups = all;
    groups.batch = ceil_div(all.batch, states);
    const Index work = states * tokens * (4 * dim + dim * operators / 8), joint = all.second ? 2 * dim : 0;
    for_each_state(groups, work, chunk * (joint + pitch), [&](Index group, Engine engine, float* spare) {
        float* const probabilities = spare + chunk * joint;
        const Index begin = group * states * tokens, end = std::min(all.count, begin + states * tokens);
        const Live live(end - begin, [&](Index token) { return all.mask[begin + token]; });
        const Scratch<Peak::Token> kets(chunk);
        const Index step = live.count ? ceil_div(live.count, ceil_div(live.count, chunk)) : 1;
        for (Index done = 0; done < live.count; done += step) {
            const Index lines = std::min(step, live.count - done);
            for (Index line = 0; line < lines; ++line)
                all.read(begin + live[done + line], spare + line * joint, kets[line]);
            const auto read = [&](Index line, auto... rest) { kets[line].joint(0, rest...); };
            const auto square = [&](Index line, Index first, Index n, const float* re, const float* im) {
                for (Index i = 0; i < n; i += W)
                    store(probabilities + line * pitch + first + i,
                          load(re + i) * load(re + i) + load(im + i) * load(im + i));
            };
            Product(engine, Field::complex, lines, operators, dim)
                .run(along_terms(read), along_terms(all.vectors.conjugate()), square);
            for (Index line = 0; line < lines; ++line)
                raise_peaks(all, begin + live[done + line], probabilities + line * pitch);
        }
    });
}

// Calls body(g) for each operator for which the token wins.
template <class Body>
INLINE void for_each_win(const Peak& all, Index token, const Body& body) {
    const unsigned char *const flags = all.reaches + token * all.operators, *const end = flags + all.operators;
    const auto* const leaders = reinterpret_cast<const std::int32_t*>(all.leaders) + token / all.tokens * all.operators;
    for (Index g = 0; g < all.operators; g += W) {
        const Index n = std::min<Index>(W, end - flags - g);
        Bytes reached = {};
        if (n == W) std::memcpy(&reached, flags + g, W);
        else std::memcpy(&reached, flags + g, n);
        const Mask led = Mask(load(reinterpret_cast<const float*>(leaders + g), n)) <= int(token % all.tokens);
        for (unsigned wins = lanes_of(__builtin_convertvector(reached, Mask) & led); wins; wins &= wins - 1)
            body(g + __builtin_ctz(wins));
    }
}

// From the gradient of a token's product to those of its factors, and its share of the gate's.
inline void pull_back_factors(const Peak& all, const Peak::Token& token, const float* pull, float* a, float* b,
                              float* gate) {
    fill_zero(a, 2 * all.first_dim), fill_zero(b, 2 * all.second_dim);
    all.for_each_vector(token, [&](Index i, Index j, Index n, Complex x, Complex y, Complex g) {
        const Index at = 2 * (i * all.second_dim + j);
        const Complex incoming = load_complex(pull + at, n), passed = incoming * conjugate(g),
                      of_a = passed * conjugate(y);
        a[2 * i] += sum(of_a.re), a[2 * i + 1] += sum(of_a.im);
        store_complex(b + 2 * j, load_complex(b + 2 * j, n) + passed * conjugate(x), n);
        if (gate) store_complex(gate + at, load_complex(gate + at, n) + incoming * conjugate(x * y), n);
    });
    token.a.pull_back_all(1, 1, a), token.b.pull_back_all(1, 1, b);
}

inline void backward(const Call& call) {
    const Peak all(call);
    const Index dim = all.dim, operators = all.operators, half = padded(dim), tokens = all.tokens;
    float *const first_gradient = call.gradient("first"), *const second_gradient = call.gradient("second");
    float* const gate_gradient = call.gradient("gate");
    const Scratch<float> vectors(2 * operators * half);
    parallel_ranges(all.threads, operators, 4 * dim, [&](Index begin, Index end, int) {
        for (Index g = begin; g < end; ++g)
            all.vectors(g, 0, dim, vectors + 2 * g * half, vectors + (2 * g + 1) * half);
    });
    // Each band of states has sums of its own for the vectors and the gate.
    const int bands =
        std::min<Index>(threads_for(all.threads, 8.0 * all.batch * operators * dim), ceil_div(all.batch + 1, 2));
    const Index vector_floats = all.vectors_gradient ? 2 * operators * half : 0, sum_floats = vector_floats + 2 * half;
    const WorkerScratch scratch(bands, sum_floats + 10 * half + 2 * W + operators);
    parallel(all.threads, bands, [&](Index band, int) {
        float *const sums = scratch[int(band)], *const formed = sums + sum_floats, *const ket = formed + 2 * half;
        float *const pull = ket + 2 * half, *const spare = pull + 2 * half, *const shares = spare + 4 * half + 2 * W;
        fill_zero(sums, sum_floats);
        for (Index state = band * all.batch / bands; state < (band + 1) * all.batch / bands; ++state) {
            fill_zero(shares, operators);
            for (Index index = state * tokens; index < (state + 1) * tokens; ++index)
                if (all.mask[index]) for_each_win(all, index, [&](Index g) { ++shares[g]; });
            for (Index index = state * tokens; index < (state + 1) * tokens; ++index) {
                Peak::Token token;
                bool wins = false;
                if (all.mask[index])
                    for_each_win(all, index, [&](Index g) {
                        if (!std::exchange(wins, true))
                            all.read(index, formed, token), token.joint(0, 0, dim, ket, ket + half),
                                fill_zero(pull, 2 * half);
                        const auto planar = [&](const float* row, Index i) {
                            return Complex{load(row + i), load(row + half + i)};
                        };
                        const auto add = [&](float* row, Index i, Complex z) {
                            add_to(row + i, z.re), add_to(row + half + i, z.im);
                        };
                        const float* const vector = vectors + 2 * g * half;
                        Complex products = {};
                        for (Index i = 0; i < dim; i += W)
                            products = products + planar(ket, i) * conjugate(planar(vector, i));
                        const float gain = 2 * all.upstream[state * operators + g] / shares[g];
                        const Complex amplitude = {splat(gain * sum(products.re)), splat(gain * sum(products.im))};
                        for (Index i = 0; i < dim; i += W) {
                            add(pull, i, amplitude * planar(vector, i));
                            if (vector_floats) add(sums + 2 * g * half, i, conjugate(amplitude) * planar(ket, i));
                        }
                    });
                float* const a = first_gradient ? first_gradient + 2 * index * all.first_dim : spare;
                float* const b = second_gradient ? second_gradient + 2 * index * all.second_dim : spare + 2 * half;
                if (!wins) {
                    fill_zero(a, 2 * all.first_dim), fill_zero(b, 2 * all.second_dim);
                    continue;
                }
                float* const joint = all.second ? ket : a;
                IntoComplexRows{joint, dim}(0, 0, dim, pull, pull + half);
                token.joint.pull_back_all(1, 1, joint);
                if (all.second)
                    pull_back_factors(all, token, joint, a, b, gate_gradient ? sums + vector_floats : nullptr);
            }
        }
    });
    parallel_ranges(all.threads, sum_floats / W, W * bands, [&](Index begin, Index end, int) {
        for (int band = 1; band < bands; ++band)
            for (Index i = begin * W; i < end * W; i += W) add_to(scratch[0] + i, load(scratch[band] + i));
    });
    if (gate_gradient) {
        copy_bytes(gate_gradient, scratch[0] + vector_floats, 2 * dim * sizeof(float));
        all.gate.pull_back_all(1, 1, gate_gradient);
    }
    if (!all.vectors_gradient) return;
    for (Index g = 0; g < operators; ++g)
        IntoComplexRows{all.vectors_gradient, dim}(g, 0, dim, scratch[0] + 2 * g * half,
                                                   scratch[0] + (2 * g + 1) * half);
    all.vectors.pull_back_all(all.threads, operators, all.vectors_gradient);
}
