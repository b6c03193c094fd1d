// Tokens that are given as amplitudes and phases, possibly as rows of embedding tables. Their kets are not kept for the
// backward pass, which computes the sines and cosines again.
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"
#include "simd/half_precision.h"

struct Tokens : Pass {
    const Index count;
    Index dim = call.size("dim"), rows = 0;
    const Dtype dtype = call.dtype("amplitude");
    void *amplitude = const_cast<void*>(call.operand<void>("amplitude")),
         *phase = const_cast<void*>(call.operand<void>("phase"));
    void *amplitude_gradient = call.gradient<void>("amplitude"), *phase_gradient = call.gradient<void>("phase");
    const bool* const mask = call.operand<bool>("mask");
    const Index* ids = nullptr;
    Index padding = -1;
    float shortest = 0;

    Tokens(const Call& call, Index each_state) : Pass(call), count(batch * each_state) {}

    bool is_live(Index token) const { return (!mask || mask[token]) && (padding < 0 || ids[token] != padding); }
};

struct TableRows : Tokens {
    // Python has checked the ids, except in a traced graph, where its assertion may run late or not at all.
    TableRows(const Call& call, Index each_state) : Tokens(call, each_state) {
        rows = call.size("rows"), ids = call.operand<Index>("ids");
        padding = call.size("padding"), shortest = float(call.number("shortest"));
        for (Index token = 0; token < count; ++token)
            if ((ids[token] < 0 || ids[token] >= rows) && is_live(token)) throw IdOutOfRange{ids[token], rows};
    }
};

// One token: an amplitude with a phase, or a real or interleaved complex ket with no phase.
struct Token {
    const float *amplitude, *phase;
    bool complex;
    Index dim;
    float damping;  // scales the amplitude's gradient

    float norm() const { return norm_of(amplitude, complex ? 2 * dim : dim); }

    // Calls body(i, ket) for each vector of the ket times `scale`.
    template <class Body>
    INLINE void for_each_vector(float scale, const Body& body) const {
        const Index n = dim;
        const float *const a = amplitude, *const angle = phase;
        if (angle) {
            for (Index i = 0; i < n; i += W) {
                const Vec length = load(a + i, n - i) * scale;
                const Complex turn = exp_i(load(angle + i, n - i));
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

// One thread's access to the amplitudes, the phases and their gradients.
class TokenSource {
  public:
    static Index floats(const Tokens& all) { return 5 * padded(all.dim); }

    TokenSource(const Tokens& all, float* scratch) : all_(all), scratch_(scratch), pitch_(padded(all.dim)) {}

    Index row_of(Index token) const { return all_.ids ? all_.ids[token] : token; }

    Token read(Index row) const {
        const DampedRow amplitude = damped(rows(all_.amplitude).read(row, scratch_), all_.dim, all_.shortest, scratch_);
        const float* const phase = rows(all_.phase).read(row, scratch_ + pitch_);
        return {amplitude.values, phase, all_.dtype == Dtype::complex64, all_.dim, amplitude.damping};
    }

    // The hardware prefetcher cannot predict the next row of a table.
    void prefetch_token(Index token) const {
        if (!all_.ids || token >= all_.count || !all_.is_live(token)) return;
        const Index floats = std::min<Index>(256, all_.dim * bytes_of(all_.dtype) / 4);
        for (void* table : {all_.amplitude, all_.phase})
            if (table) prefetch(reinterpret_cast<const float*>(rows(table).address(row_of(token))), floats);
    }

    void clear_gradient(Index row, Index count = 1) const {
        rows(all_.amplitude_gradient).clear(row, count), rows(all_.phase_gradient).clear(row, count);
    }

    // Stores a row's gradients, where the gradient of its ket is `coefficient` times `upstream`. If `norm` is given,
    // that ket is the unit ket, and the return value is Re <ket, upstream>.
    float pull_back(Index row, const float* upstream, float coefficient, const float* norm, float norm_gradient) const {
        const Token token = read(row);
        const Index dim = all_.dim;
        const Rows amplitudes = rows(all_.amplitude_gradient), phases = rows(all_.phase_gradient);
        float* const of_amplitude = amplitudes.draft(row, scratch_ + 2 * pitch_);
        if (token.complex) {
            float length = *norm;
            const Kets ket{token.amplitude, &length, dim};
            const float along = ket.dot(0, upstream);
            if (!of_amplitude) return along;
            copy_bytes(of_amplitude, upstream, 2 * dim * sizeof(float));
            ket.pull_back(0, of_amplitude, along, coefficient, norm_gradient);
            return along;
        }
        float *const of_phase = phases.draft(row, scratch_ + 3 * pitch_), *const radial = scratch_ + 4 * pitch_;
        const float inverse = norm ? 1 / *norm : 1;
        Vec products = {};
        for (Index i = 0; i < dim; i += W) {
            const Complex grad = load_complex(upstream + 2 * i, dim - i);
            const Complex turn = token.phase ? exp_i(load(token.phase + i, dim - i)) : Complex{splat(1), Vec{}};
            const Vec length = load(token.amplitude + i, dim - i) * inverse;
            const Vec outward = token.phase ? grad.re * turn.re + grad.im * turn.im : grad.re;
            if (of_phase) store(of_phase + i, coefficient * length * (grad.im * turn.re - grad.re * turn.im), dim - i);
            if (norm) store(radial + i, outward), products += outward * length;
            else if (of_amplitude) store(of_amplitude + i, outward, dim - i);
        }
        const float along = sum(products);
        for (Index i = 0; norm && of_amplitude && i < dim; i += W) {
            const Vec length = load(token.amplitude + i, dim - i) * inverse, across = load(radial + i) - along * length;
            store(of_amplitude + i, across * coefficient * inverse + norm_gradient * length, dim - i);
        }
        if (of_amplitude && token.damping != 1) scale_floats(of_amplitude, token.damping, dim, of_amplitude);
        amplitudes.commit(row, of_amplitude), phases.commit(row, of_phase);
        return along;
    }

  private:
    Rows rows(void* data) const { return {data, all_.dtype, all_.dim}; }

    const Tokens& all_;
    float* scratch_;
    Index pitch_;
};

// Runs body(item, source, scratch) for each item. Each thread has its own `TokenSource` and `scratch_floats` more
// floats.
template <class Body>
void for_each_with_source(const Tokens& all, Index items, Index floats, Index scratch_floats, const Body& body) {
    if (!items) return;
    const int threads = int(std::min<Index>(all.threads, items));
    const WorkerScratch memory(threads, TokenSource::floats(all) + scratch_floats);
    parallel_ranges(threads, items, floats, [&](Index begin, Index end, int worker) {
        const TokenSource source(all, memory[worker]);
        for (Index item = begin; item < end; ++item) body(item, source, memory[worker] + TokenSource::floats(all));
    });
}

inline void store_kets(const Tokens& all, float* kets) {
    const Index dim = all.dim;
    for_each_with_source(all, all.batch, 4 * dim, 0, [&](Index token, const TokenSource& source, float*) {
        float* const ket = kets + 2 * token * dim;
        if (!all.is_live(token)) return fill_zero(ket, 2 * dim);
        source.prefetch_token(token + 1);
        source.read(source.row_of(token)).for_each_vector(1, [=](Index i, Complex value) {
            store_complex(ket + 2 * i, value, dim - i);
        });
    });
}
