// The Born rule for a mixture of unit kets, p = Σ_l c_l |<v|ψ_l>|², as one matrix product.
//
// For G vectors, a token's amplitudes are kept as G real parts and then, unless the vectors are real, G imaginary
// parts.
#pragma once

#include "binding/pass.h"
#include "gemm/blocked.h"
#include "kets/kets.h"
#include "kets/mixture.h"
#include "measure/common.h"

struct BornRule : Measurement {
    const Index tokens;
    float* const amplitudes = call.buffer("amplitudes");

    BornRule(const Call& call, Index tokens, Index dim) : Measurement(call, dim), tokens(tokens) {}
};

// Reads the real or the imaginary part of a unit vector.
inline void read_part(const Kets& vectors, Index g, bool imaginary, Index first, Index count, float* target) {
    if (vectors.real) return vectors(g, first, count, target, target);
    const float inverse = inverse_of(vectors.norms[g]), factor = imaginary ? vectors.im_sign * inverse : inverse;
    for (Index i = 0; i < count; i += W) {
        const Complex value = load_complex(vectors.row(g) + 2 * (first + i), count - i);
        store(target + i, (imaginary ? value.im : value.re) * factor);
    }
}

// Null coefficients stand for ones. Real kets take a real product, with two columns for each complex vector.
inline void apply_born_rule(const BornRule& born, const LiveTokens& live, Field field, const Reader& unit_kets,
                            const float* coefficients) {
    const Index tokens = born.tokens, operators = born.operators;
    const Gemm product(born.engine, field, live.count, field == Field::real ? born.parts * operators : operators,
                       born.dim);
    // A state that began in an earlier band is summed separately, so that no two threads add to the same row.
    const Index band = product.band(), bands = tokens > 1 && operators ? ceil_div(live.count, band) : 0;
    const Scratch<float> carried(bands * operators);
    const auto continues = [&](Index line, Index state) { return line > 0 && live[line - 1] >= state * tokens; };
    const auto square_and_sum = [&](Index line, Index first, Index n, const auto& amplitude) {
        const Index token = live[line], state = token / tokens, band_start = line / band * band;
        const bool fresh = line == band_start || !continues(line, state);
        float* const total =
            (continues(band_start, state) ? carried + line / band * operators : born.result + state * operators) +
            first;
        float* const kept = born.amplitudes ? born.amplitudes + born.parts * token * operators + first : nullptr;
        const float coefficient = coefficients ? coefficients[token] : 1;
        for (Index i = 0; i < n; i += W) {
            const auto z = amplitude(i);
            if (kept) store(kept + i, z.re, n - i);
            if constexpr (sizeof(z) == sizeof(Complex)) {
                if (kept) store(kept + operators + i, z.im, n - i);
            }
            store(total + i, (fresh ? Vec{} : load(total + i, n - i)) + coefficient * squared_modulus(z), n - i);
        }
    };
    if (field == Field::complex) {
        const auto write = [&](Index line, Index first, Index n, const float* re, const float* im) {
            square_and_sum(line, first, n, [=](Index i) { return Complex{load(re + i), load(im + i)}; });
        };
        product.run(along_terms(live.only(unit_kets)), along_terms(born.vectors.conjugate()), write);
    } else if (born.vectors.real) {
        const auto write = [&](Index line, Index first, Index n, const float* re, const float*) {
            square_and_sum(line, first, n, [=](Index i) { return Number<Vec, false>{load(re + i)}; });
        };
        product.run(along_terms(live.only(unit_kets)), along_terms(born.vectors), write);
    } else {
        const auto parts = [&](Index line, Index first, Index n, float* target, float*) {
            read_part(born.vectors.conjugate(), line / 2, line % 2, first, n, target);
        };
        const auto write = [&](Index line, Index first, Index n, const float* pairs, const float*) {
            square_and_sum(line, first / 2, n / 2, [=](Index i) { return load_complex(pairs + 2 * i, n / 2 - i); });
        };
        product.run(along_terms(live.only(unit_kets)), along_terms(parts), write);
    }
    for (Index index = 1; index < bands; ++index) {
        const Index state = live[index * band] / tokens;
        if (!continues(index * band, state)) continue;
        float* const total = born.result + state * operators;
        for (Index i = 0; i < operators; i += W)
            add_to(total + i, load(carried + index * operators + i, operators - i), operators - i);
    }
    for (Index state = 0, line = 0; state < born.batch; ++state) {  // states of padding alone give zero
        const Index before = line;
        while (line < live.count && live[line] < (state + 1) * tokens) ++line;
        if (line == before) fill_zero(born.result + state * operators, operators);
    }
}

// A `Reader` of 2 c u <v|ψ> for the upstream gradient u, with one line for each token. In a real product, the line
// holds the real parts and then the imaginary parts.
struct AmplitudeGradients {
    const BornRule& born;
    Field field;
    const float* coefficients;
    float im_sign;

    void operator()(Index token, Index first, Index count, float* re, float* im) const {
        if (field == Field::complex) return read(token, 0, first, count, re), read(token, 1, first, count, im);
        for_each_run(first, count, born.operators,
                     [&](Index part, Index g, Index run, Index offset) { read(token, part, g, run, re + offset); });
        store(re + count, Vec{});
    }

    INLINE void read(Index token, Index part, Index first, Index count, float* target) const {
        const Index operators = born.operators;
        const float* const kept = born.amplitudes + (born.parts * token + part) * operators + first;
        const float* const upstream = born.upstream + token / born.tokens * operators + first;
        const float factor = (coefficients ? 2 * coefficients[token] : 2) * (part ? im_sign : 1);
        if (count < operators) prefetch(kept + born.parts * LINES_AHEAD * operators, count);
        for (Index i = 0; i < count; i += W)
            store(target + i, factor * load(upstream + i, count - i) * load(kept + i, count - i));
    }
};

// Computes the gradients of the unit kets, without the factors c_l.
inline void pull_back_unit_kets(const BornRule& born, const LiveTokens& live, const Kets& kets, float* gradient) {
    const Index operators = born.operators;
    const auto parts = [&](Index line, Index first, Index n, float* target, float*) {
        read_part(born.vectors.conjugate(), line % operators, line / operators, first, n, target);
    };
    Gemm(born.engine, kets.field(), live.count, born.dim, kets.real ? born.parts * operators : operators)
        .run(along_terms(live.only(AmplitudeGradients{born, kets.field(), nullptr, 1})),
             kets.real ? across_terms(parts) : across_terms(born.vectors), live.into(gradient, kets));
}

inline void pull_back_vectors(const BornRule& born, const LiveTokens& live, Field field, const Reader& unit_kets,
                              const float* coefficients) {
    const Index dim = born.dim, operators = born.operators, pitch = padded(dim);
    const bool parted = field == Field::real && !born.vectors.real;  // the real and imaginary parts are separate rows
    const IntoComplexRows complex_rows{born.vectors_gradient, dim};
    const Scratch<float> parts(parted ? 2 * operators * pitch : 0);
    const IntoRealRows real_rows = parted ? IntoRealRows{parts, pitch} : IntoRealRows{born.vectors_gradient, dim};
    Gemm(born.engine, field, parted ? 2 * operators : operators, dim, live.count)
        .run(across_terms(live.only(AmplitudeGradients{born, field, coefficients, -1})),
             across_terms(live.only(unit_kets)), field == Field::real ? Writer(real_rows) : Writer(complex_rows));
    for (Index g = 0; parted && g < operators; ++g)
        complex_rows(g, 0, dim, parts + g * pitch, parts + (operators + g) * pitch);
    born.vectors.pull_back_all(born.threads, operators, born.vectors_gradient);
}

// Computes the gradients of the weights and norms from the kept amplitudes alone, and fills in the coefficients.
inline void pull_back_coefficients(const BornRule& born, const Mixture& mixture, float* coefficients,
                                   float* norm_gradients) {
    const Index tokens = born.tokens, operators = born.operators;
    for_each_state(born, 2 * tokens * (operators + W), 0, [&](Index state, Engine, float*) {
        const Index first = state * tokens;
        for (Index token = first; token < first + tokens; ++token) {
            const float* const kept = born.amplitudes + born.parts * token * operators;
            Vec total = {};
            for (Index i = 0; mixture.norms[token] != 0 && i < operators; i += W) {
                const Vec x = load(kept + i, operators - i);
                const Vec y = born.vectors.real ? Vec{} : load(kept + operators + i, operators - i);
                total += load(born.upstream + state * operators + i, operators - i) * (x * x + y * y);
            }
            norm_gradients[token] = sum(total);
        }
        mixture.weigh_backward(state, coefficients + first, mixture.weigh(state, coefficients + first),
                               norm_gradients + first);
    });
}
