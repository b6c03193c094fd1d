// polar and superpose, from tokens or from the rows of tables. No token's ket is stored; the backward pass computes
// sines and cosines again.

// One token: complex (no phase, interleaved), real (no phase) or an amplitude with a phase.
struct Token {
    const float *amplitude, *phase;
    bool complex;
    Index dim;

    float norm() const { return norm_of(amplitude, complex ? 2 * dim : dim); }

    // Calls body(i, ket) for each vector of the ket times `scale`.
    template <class Body>
    INLINE void for_each_vector(float scale, const Body& body) const {
        const Index n = dim;
        const float *const a = amplitude, *const angle = phase;
        if (angle) {
            for (Index i = 0; i < n; i += W) {
                const Vec length = load(a + i, n - i) * scale;
                const Complex turn = rotation(load(angle + i, n - i));
                body(i, Complex{length * turn.re, length * turn.im});
            }
        } else if (complex) {
            for (Index i = 0; i < n; i += W) {
                const Complex value = load_complex(a + 2 * i, n - i);
                body(i, Complex{value.re * scale, value.im * scale});
            }
        } else {
            for (Index i = 0; i < n; i += W) body(i, Complex{load(a + i, n - i) * scale, Vec{}});
        }
    }
};

// A worker's view of the amplitudes, the phases and their gradients.
class Source {
  public:
    static Index floats(const Call& call) { return 5 * padded(call.dim); }

    Source(const Call& call, float* spare) : call_(call), spare_(spare), pitch_(padded(call.dim)) {}

    bool counts(Index token) const { return !call_.in.mask || call_.in.mask[token]; }
    Index row_of(Index token) const { return call_.in.ids ? call_.in.ids[token] : token; }

    Token read(Index row) const {
        return {rows(call_.in.state).read(row, spare_), rows(call_.in.second).read(row, spare_ + pitch_),
                call_.dtype == Dtype::complex64, call_.dim};
    }

    // Rows of a table lie anywhere, so the hardware cannot guess the next.
    void prefetch_token(Index token) const {
        if (!call_.in.ids || token >= call_.batch * call_.tokens || !counts(token)) return;
        const Index floats = std::min<Index>(256, call_.dim * bytes_of(call_.dtype) / 4);
        for (void* table : {call_.in.state, call_.in.second})
            if (table) prefetch(reinterpret_cast<const float*>(rows(table).address(row_of(token))), floats);
    }

    void clear_gradient(Index row) const {
        rows(call_.gradient.state).clear(row), rows(call_.gradient.second).clear(row);
    }

    // Stores a row's gradients, given `coefficient` times `upstream` as the gradient of its ket. With a norm, that
    // ket is the unit one, and the result is Re <ket, upstream>.
    float pull_back(Index row, const float* upstream, float coefficient, const float* norm, float norm_gradient) const {
        const Token token = read(row);
        const Index dim = call_.dim;
        const Rows amplitudes = rows(call_.gradient.state), phases = rows(call_.gradient.second);
        float* const of_amplitude = amplitudes.draft(row, spare_ + 2 * pitch_);
        if (token.complex) {
            float length = *norm;
            const Kets ket{token.amplitude, &length, dim};
            const float along = ket.dot(0, upstream);
            if (!of_amplitude) return along;
            std::memcpy(of_amplitude, upstream, 2 * dim * sizeof(float));
            ket.pull_back(0, of_amplitude, along, coefficient, norm_gradient);
            return along;
        }
        float *const of_phase = phases.draft(row, spare_ + 3 * pitch_), *const radial = spare_ + 4 * pitch_;
        const float inverse = norm ? 1 / *norm : 1;
        Vec products = {};
        for (Index i = 0; i < dim; i += W) {
            const Complex pull = load_complex(upstream + 2 * i, dim - i);
            const Complex turn = token.phase ? rotation(load(token.phase + i, dim - i)) : Complex{splat(1), Vec{}};
            const Vec length = load(token.amplitude + i, dim - i) * inverse;
            const Vec outward = token.phase ? pull.re * turn.re + pull.im * turn.im : pull.re;
            if (of_phase) store(of_phase + i, coefficient * length * (pull.im * turn.re - pull.re * turn.im), dim - i);
            if (norm) store(radial + i, outward), products += outward * length;
            else if (of_amplitude) store(of_amplitude + i, outward, dim - i);
        }
        const float along = sum(products);
        for (Index i = 0; norm && of_amplitude && i < dim; i += W) {
            const Vec length = load(token.amplitude + i, dim - i) * inverse, across = load(radial + i) - along * length;
            store(of_amplitude + i, across * coefficient * inverse + norm_gradient * length, dim - i);
        }
        amplitudes.commit(row, of_amplitude), phases.commit(row, of_phase);
        return along;
    }

  private:
    Rows rows(void* data) const { return {data, call_.dtype, call_.dim}; }

    const Call& call_;
    float* spare_;
    Index pitch_;
};

// A sum of many rows. Adding them in groups keeps the rounding error of a long sum small.
class RowSum {
  public:
    RowSum(float* memory, Index floats) : group(memory), total_(memory + floats), floats_(floats) {
        fill_zero(group, floats);
    }

    // Call after each row that is added to `group`.
    void added() {
        if (++rows_ % GROUP) return;
        for (Index i = 0; i < floats_; i += W)
            store(total_ + i, load(group + i) + (rows_ > GROUP ? load(total_ + i) : Vec{}));
        fill_zero(group, floats_);
    }

    const float* finish() {
        for (Index i = 0; rows_ >= GROUP && i < floats_; i += W) add_to(group + i, load(total_ + i));
        return group;
    }

    float* const group;

  private:
    static constexpr Index GROUP = 256;
    float* const total_;
    Index floats_, rows_ = 0;
};

// Runs body(item, source, spare) over items, giving each worker a Source and `spare_floats` more floats.
template <class Body>
void for_each_with_source(const Call& call, Index items, Index floats, Index spare_floats, const Body& body) {
    if (!items) return;
    const int threads = int(std::min<Index>(call.threads, items));
    const WorkerScratch scratch(threads, Source::floats(call) + spare_floats);
    parallel_ranges(threads, items, floats, [&](Index begin, Index end, int worker) {
        const Source source(call, scratch[worker]);
        for (Index item = begin; item < end; ++item) body(item, source, scratch[worker] + Source::floats(call));
    });
}

// With no ids or mask, polar is element-wise, so short rows can run as one long one. Returns whether they did.
inline bool run_as_long_rows(const Call& call, void (*pass)(const Call&)) {
    constexpr Index LONG = 512;
    if (call.in.ids || call.in.mask || call.batch < 2 || call.dim >= LONG) return false;
    const Index elements = call.batch * call.dim, done = elements / LONG * LONG;
    Call part = call;
    part.batch = elements / LONG, part.dim = LONG;
    pass(part);
    part.batch = 1, part.dim = elements - done;
    for (void** array : {&part.in.state, &part.in.second, &part.gradient.state, &part.gradient.second})
        if (*array) *array = static_cast<char*>(*array) + done * bytes_of(call.dtype);
    if (call.upstream) part.upstream += 2 * done;
    else part.result += 2 * done;
    pass(part);
    return true;
}

inline void polar_forward(const Call& call) {
    if (run_as_long_rows(call, polar_forward)) return;
    const Index dim = call.dim;
    for_each_with_source(call, call.batch, 4 * dim, 0, [&](Index token, const Source& source, float*) {
        float* const ket = call.result + 2 * token * dim;
        if (!source.counts(token)) return fill_zero(ket, 2 * dim);
        source.prefetch_token(token + 1);
        source.read(source.row_of(token)).for_each_vector(1, [=](Index i, Complex value) {
            store_complex(ket + 2 * i, value, dim - i);
        });
    });
}

inline void superpose_forward(const Call& call) {
    const Index tokens = call.tokens, dim = call.dim, pitch = padded(dim);
    const bool by_norm = call.weighting == Weighting::norm;
    const auto superpose = [&](Index state, const Source& source, float* spare) {
        const Index first = state * tokens;
        float *const norms = call.norms + first, *const softmax = spare + 4 * pitch;
        if (by_norm) {
            for (Index l = 0; l < tokens; ++l)
                norms[l] = source.counts(first + l) ? source.read(source.row_of(first + l)).norm() : 0;
            weigh(call, state, softmax);
        }
        RowSum rows(spare, 2 * pitch);
        for (Index l = 0; l < tokens; ++l) {
            if (!source.counts(first + l)) {
                norms[l] = 0;
                continue;
            }
            source.prefetch_token(first + l + 1);
            const Token token = source.read(source.row_of(first + l));
            if (!by_norm) norms[l] = token.norm();
            if (norms[l] == 0) continue;
            const float weight = by_norm ? softmax[l] : call.in.weights ? call.in.weights[first + l] : 1;
            token.for_each_vector(1 / norms[l], [=, re = rows.group](Index i, Complex unit) {
                add_to(re + i, weight * unit.re), add_to(re + pitch + i, weight * unit.im);
            });
            rows.added();
        }
        const float* const total = rows.finish();
        const float inverse = inverse_of(call.kept[2 * state] = call.kept[2 * state + 1] = norm_of(total, 2 * pitch));
        for (Index i = 0; i < dim; i += W) {
            const Complex unit = {load(total + i) * inverse, load(total + pitch + i) * inverse};
            store_complex(call.result + 2 * (state * dim + i), unit, dim - i);
        }
    };
    for_each_with_source(call, call.batch, 2 * (tokens + 1) * dim, 4 * pitch + tokens, superpose);
}

// The gradient of a state's sum before it was scaled to length one.
inline void pull_through_unit(const Call& call, Index state, float* target) {
    const Index floats = 2 * call.dim;
    const float *const unit = call.result + state * floats, *const upstream = call.upstream + state * floats;
    const float inverse = inverse_of(call.kept[2 * state]), along = scaled_dot(unit, 1, upstream, floats);
    if (inverse == 0) return fill_zero(target, floats);
    for (Index i = 0; i < floats; i += W)
        store(target + i, (load(upstream + i, floats - i) - along * load(unit + i, floats - i)) * inverse, floats - i);
}

// Stores a token's unit ket, interleaved.
inline void store_unit(const Token& token, float norm, float* target) {
    token.for_each_vector(1 / norm, [=](Index i, Complex unit) { store_complex(target + 2 * i, unit, W); });
}

inline void polar_backward(const Call& call) {
    if (run_as_long_rows(call, polar_backward)) return;
    for_each_with_source(call, call.batch, 6 * call.dim, 0, [&](Index token, const Source& source, float*) {
        if (source.counts(token)) source.pull_back(token, call.upstream + 2 * token * call.dim, 1, nullptr, 0);
        else source.clear_gradient(token);
    });
}

inline void superpose_backward(const Call& call) {
    const Index tokens = call.tokens, dim = call.dim, pitch = padded(dim);
    const bool by_norm = call.weighting == Weighting::norm;
    const auto pull_back = [&](Index state, const Source& source, float* spare) {
        const Index first = state * tokens;
        const float* const norms = call.norms + first;
        float *const pull = spare, *const unit = spare + 2 * pitch;
        float *const coefficients = spare + 4 * pitch, *const gradients = coefficients + tokens;
        pull_through_unit(call, state, pull);
        const double total = weigh(call, state, coefficients);
        if (by_norm) {  // each norm's gradient depends on every token
            for (Index l = 0; l < tokens; ++l) {
                if (norms[l] != 0) store_unit(source.read(first + l), norms[l], unit);
                gradients[l] = norms[l] == 0 ? 0 : scaled_dot(unit, 1, pull, 2 * dim);
            }
            unweigh(call, state, coefficients, total, gradients);
        }
        for (Index l = 0; l < tokens; ++l) {
            float along = 0;
            if (norms[l] == 0) source.clear_gradient(first + l);
            else along = source.pull_back(first + l, pull, coefficients[l], norms + l, by_norm ? gradients[l] : 0);
            if (call.gradient.weights) call.gradient.weights[first + l] = along;
        }
    };
    for_each_with_source(call, call.batch, 4 * (tokens + 1) * dim, 4 * pitch + 2 * tokens, pull_back);
}
