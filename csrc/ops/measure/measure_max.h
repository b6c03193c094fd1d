// The largest probability over each state's tokens, without storing the probabilities of all tokens.
//
// A token is one ket, a Kronecker product of two, or such a product times a gate, entry by entry.
#pragma once

#include "binding/pass.h"
#include "gemm/blocked.h"
#include "gemm/microkernel.h"
#include "kets/kets.h"
#include "measure/common.h"

// A token's two factors and its joint ket, each as `Kets` with one row.
struct FactoredToken {
    float norms[3];
    Kets a, b, joint;
};

// The forward pass records which tokens attain each maximum. `reaches` says whether a token was at least as large as
// all before it, and `leaders` holds the position at which the maximum first took its final value. A token wins if it
// reaches and does not lie before the leader.
template <bool kComplex>
struct MaxMeasurement : Measurement {
    using Scalar = Number<Vec, kComplex>;
    static constexpr int PARTS = kComplex ? 2 : 1;
    const Index tokens = call.size("tokens"), count = batch * tokens, first_dim = call.size("dim");
    const bool* const mask = call.operand<bool>("mask");
    const float *const first = call.operand("first"), *const second = call.operand("second");
    const Index second_dim = second ? call.size("second_dim") : 1;
    unsigned char* const reaches = call.buffer<unsigned char>("reaches");
    float* const leaders = call.buffer("leaders");  // the entries are int32
    float gate_norm = 1;
    const Kets gate = {call.operand("gate"), &gate_norm, dim, !kComplex};

    explicit MaxMeasurement(const Call& call)
        : Measurement(call, call.size("dim") * (call.operand("second") ? call.size("second_dim") : 1)) {
        if (gate.data) gate.find_norms(1, 1);
    }

    // Calls body(i, j, n, a_i, b_j, gate_ij) with entries of the unit kets, for each vector of n entries from j on.
    template <class Body>
    INLINE void for_each_vector(const FactoredToken& token, const Body& body) const {
        const float a_scale = inverse_of(token.norms[0]), b_scale = inverse_of(token.norms[1]);
        const float gate_scale = inverse_of(gate_norm);
        for (Index j = 0; j < second_dim; j += W) {
            const Index n = second_dim - j;
            const Scalar y = load_numbers<kComplex>(token.b.data + PARTS * j, n) * b_scale;
            for (Index i = 0; i < first_dim; ++i) {
                body(i, j, n, splat_number<kComplex>(token.a.data + PARTS * i) * a_scale, y,
                     gate.data ? load_numbers<kComplex>(gate.data + PARTS * (i * second_dim + j), n) * gate_scale
                               : Scalar{splat(1)});
            }
        }
    }

    // Reads one token. A joint ket is formed in `scratch`, which has room for one.
    void read(Index index, float* scratch, FactoredToken& token) const {
        token.a = {first + PARTS * index * first_dim, token.norms, first_dim, !kComplex};
        token.norms[0] = token.norms[2] = norm_of(token.a.data, PARTS * first_dim);
        token.joint = {second ? scratch : token.a.data, token.norms + 2, dim, !kComplex};
        if (!second) return;
        token.b = {second + PARTS * index * second_dim, token.norms + 1, second_dim, !kComplex};
        token.norms[1] = norm_of(token.b.data, PARTS * second_dim);
        for_each_vector(token, [&](Index i, Index j, Index n, Scalar x, Scalar y, Scalar g) {
            store_numbers(scratch + PARTS * (i * second_dim + j), x * y * g, n);
        });
        token.norms[2] = norm_of(scratch, PARTS * dim);
    }
};

template <bool kComplex>
void update_maxima(const MaxMeasurement<kComplex>& all, Index token, const float* probabilities) {
    const Index operators = all.operators, at = token / all.tokens * operators;
    const Bits position = Bits{} + std::uint32_t(token % all.tokens);
    for (Index g = 0; g < operators; g += W) {
        const Index n = operators - g;
        const Vec raw = load(probabilities + g), p = select(raw > 1, splat(1), raw);
        const Vec peak = load(all.result + at + g, n);
        const Mask rises = (p > peak) | (p != p);
        store(all.result + at + g, select(rises, p, peak), n);
        if (!all.reaches) continue;
        store(all.leaders + at + g, Vec(select(rises, position, Bits(load(all.leaders + at + g, n)))), n);
        const Bytes flags = __builtin_convertvector(rises | ((p == peak) & (p > 0)), Bytes);
        if (n >= W) std::memcpy(all.reaches + token * operators + g, &flags, W);
        else std::memcpy(all.reaches + token * operators + g, &flags, n);
    }
}

template <bool kComplex>
void measure_forward(const Call& call) {
    const MaxMeasurement<kComplex> all(call);
    const Index dim = all.dim, operators = all.operators, pitch = padded(operators), tokens = all.tokens;
    fill_zero(all.result, all.batch * operators);
    if (all.reaches) std::memset(all.reaches, 0, all.count * operators), fill_zero(all.leaders, all.batch * operators);
    if (!all.count) return;
    // Tokens go through the product one chunk at a time, so only one chunk's probabilities are in memory.
    const Index chunk = std::min(all.count, (dim + operators > 1024 ? 6 : 3) * MC);
    const Index states = std::max<Index>(1, std::min(2 * chunk / tokens, ceil_div(all.batch, all.threads)));
    Pass groups = all;
    groups.batch = ceil_div(all.batch, states);
    const Index work = states * tokens * (4 * dim + dim * operators / 8), joint = all.second ? all.PARTS * dim : 0;
    for_each_state(groups, work, chunk * (joint + pitch), [&](Index group, Engine engine, float* scratch) {
        float* const probabilities = scratch + chunk * joint;
        const Index begin = group * states * tokens, end = std::min(all.count, begin + states * tokens);
        const LiveTokens live(end - begin, [&](Index token) { return all.mask[begin + token]; });
        const Scratch<FactoredToken> kets(chunk);
        const Index step = live.count ? ceil_div(live.count, ceil_div(live.count, chunk)) : 1;
        for (Index done = 0; done < live.count; done += step) {
            const Index lines = std::min(step, live.count - done);
            for (Index line = 0; line < lines; ++line)
                all.read(begin + live[done + line], scratch + line * joint, kets[line]);
            const auto read = [&](Index line, auto... rest) { kets[line].joint(0, rest...); };
            const auto square = [&](Index line, Index first, Index n, const float* re, const float* im) {
                for (Index i = 0; i < n; i += W)
                    store(probabilities + line * pitch + first + i,
                          squared_modulus(load_planar<kComplex>(re + i, im - re)));
            };
            Gemm(engine, all.vectors.field(), lines, operators, dim)
                .run(along_terms(read), along_terms(all.vectors.conjugate()), square);
            for (Index line = 0; line < lines; ++line)
                update_maxima(all, begin + live[done + line], probabilities + line * pitch);
        }
    });
}

// Calls body(g) for each operator for which the token wins.
template <bool kComplex, class Body>
INLINE void for_each_win(const MaxMeasurement<kComplex>& all, Index token, const Body& body) {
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

// Computes the gradients of a token's factors from that of its joint ket, and adds to the gradient of the gate.
template <bool kComplex>
void pull_back_factors(const MaxMeasurement<kComplex>& all, const FactoredToken& token, const float* grad, float* a,
                       float* b, float* gate) {
    using Scalar = Number<Vec, kComplex>;
    constexpr int PARTS = kComplex ? 2 : 1;
    const auto add = [](float* target, Scalar z, Index n) {
        store_numbers(target, load_numbers<kComplex>(target, n) + z, n);
    };
    fill_zero(a, PARTS * all.first_dim), fill_zero(b, PARTS * all.second_dim);
    all.for_each_vector(token, [&](Index i, Index j, Index n, Scalar x, Scalar y, Scalar g) {
        const Index at = PARTS * (i * all.second_dim + j);
        const Scalar incoming = load_numbers<kComplex>(grad + at, n), passed = incoming * conjugate(g);
        add_sum(a + PARTS * i, passed * conjugate(y));
        add(b + PARTS * j, passed * conjugate(x), n);
        if (gate) add(gate + at, incoming * conjugate(x * y), n);
    });
    token.a.pull_back_all(1, 1, a), token.b.pull_back_all(1, 1, b);
}

template <bool kComplex>
void measure_backward(const Call& call) {
    using Scalar = Number<Vec, kComplex>;
    constexpr int PARTS = kComplex ? 2 : 1;
    const MaxMeasurement<kComplex> all(call);
    const Index dim = all.dim, operators = all.operators, half = padded(dim), tokens = all.tokens;
    float *const first_gradient = call.gradient("first"), *const second_gradient = call.gradient("second");
    float* const gate_gradient = call.gradient("gate");
    const Scratch<float> vectors(PARTS * operators * half);
    parallel_ranges(all.threads, operators, 4 * dim, [&](Index begin, Index end, int) {
        for (Index g = begin; g < end; ++g)
            all.vectors(g, 0, dim, vectors + PARTS * g * half, vectors + (PARTS * (g + 1) - 1) * half);
    });
    // Each band of states has its own sums for the gradients of the vectors and the gate.
    const int bands =
        std::min<Index>(threads_for(all.threads, 8.0 * all.batch * operators * dim), ceil_div(all.batch + 1, 2));
    const Index vector_floats = all.vectors_gradient ? PARTS * operators * half : 0,
                sum_floats = vector_floats + 2 * half;
    const WorkerScratch memory(bands, sum_floats + 10 * half + 2 * W + operators);
    parallel(all.threads, bands, [&](Index band, int) {
        float *const sums = memory[int(band)], *const formed = sums + sum_floats, *const ket = formed + 2 * half;
        float *const grad = ket + 2 * half, *const scratch = grad + 2 * half,
                     *const shares = scratch + 4 * half + 2 * W;
        fill_zero(sums, sum_floats);
        for (Index state = band * all.batch / bands; state < (band + 1) * all.batch / bands; ++state) {
            fill_zero(shares, operators);
            for (Index index = state * tokens; index < (state + 1) * tokens; ++index)
                if (all.mask[index]) for_each_win(all, index, [&](Index g) { ++shares[g]; });
            for (Index index = state * tokens; index < (state + 1) * tokens; ++index) {
                FactoredToken token;
                bool wins = false;
                if (all.mask[index])
                    for_each_win(all, index, [&](Index g) {
                        if (!std::exchange(wins, true)) {
                            all.read(index, formed, token);
                            token.joint(0, 0, dim, ket, ket + half);
                            fill_zero(grad, 2 * half);
                        }
                        const auto planar = [&](const float* row, Index i) {
                            return load_planar<kComplex>(row + i, half);
                        };
                        const auto add = [&](float* row, Index i, Scalar z) {
                            store_planar(row + i, half, planar(row, i) + z);
                        };
                        const float* const vector = vectors + PARTS * g * half;
                        Scalar products = {};
                        for (Index i = 0; i < dim; i += W)
                            products = products + planar(ket, i) * conjugate(planar(vector, i));
                        float parts[2] = {};
                        add_sum(parts, products);
                        const float gain = 2 * all.upstream[state * operators + g] / shares[g];
                        const Scalar amplitude = splat_number<kComplex>(parts) * gain;
                        for (Index i = 0; i < dim; i += W) {
                            add(grad, i, amplitude * planar(vector, i));
                            if (vector_floats) add(sums + PARTS * g * half, i, conjugate(amplitude) * planar(ket, i));
                        }
                    });
                float* const a = first_gradient ? first_gradient + PARTS * index * all.first_dim : scratch;
                float* const b =
                    second_gradient ? second_gradient + PARTS * index * all.second_dim : scratch + 2 * half;
                if (!wins) {
                    fill_zero(a, PARTS * all.first_dim), fill_zero(b, PARTS * all.second_dim);
                    continue;
                }
                float* const joint = all.second ? ket : a;
                interleave<kComplex>(grad, half, dim, joint);
                token.joint.pull_back_all(1, 1, joint);
                if (all.second)
                    pull_back_factors(all, token, joint, a, b, gate_gradient ? sums + vector_floats : nullptr);
            }
        }
    });
    parallel_ranges(all.threads, sum_floats / W, W * bands, [&](Index begin, Index end, int) {
        for (int band = 1; band < bands; ++band)
            for (Index i = begin * W; i < end * W; i += W) add_to(memory[0] + i, load(memory[band] + i));
    });
    if (gate_gradient) {
        copy_bytes(gate_gradient, memory[0] + vector_floats, PARTS * dim * sizeof(float));
        all.gate.pull_back_all(1, 1, gate_gradient);
    }
    if (!all.vectors_gradient) return;
    for (Index g = 0; g < operators; ++g)
        interleave<kComplex>(memory[0] + PARTS * g * half, half, dim, all.vectors_gradient + PARTS * g * dim);
    all.vectors.pull_back_all(all.threads, operators, all.vectors_gradient);
}

inline void forward(const Call& call) {
    (call.is_complex("first") ? measure_forward<true> : measure_forward<false>)(call);
}
inline void backward(const Call& call) {
    (call.is_complex("first") ? measure_backward<true> : measure_backward<false>)(call);
}
