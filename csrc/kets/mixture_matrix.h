// The density matrices of mixtures, packed as the real matrices S = Re + Im, and their gradients.
#pragma once

#include "binding/pass.h"
#include "gemm/blocked.h"
#include "gemm/skinny.h"
#include "kets/hermitian.h"
#include "kets/kets.h"
#include "kets/mixture.h"
#include "kets/short_kets.h"

// S = Σ c [(x + y) xᵀ + (y - x) yᵀ] over unit kets x + iy. This real product is half the work of the complex one.
inline void gram(Engine engine, const Kets& kets, const float* coefficients, Index count, float* packed) {
    const auto directly = [&](auto field, auto size) { gram_of_short<field, size>(kets, coefficients, count, packed); };
    if (if_short(engine, kets, count, directly)) return;
    const LiveTokens live(kets, count);
    if (kets.real) {
        const auto weighted = [&](Index token, Index first, Index n, float* target, float*) {
            kets(token, first, n, target, target);
            for (Index i = 0; i < n; i += W) store(target + i, load(target + i) * coefficients[token]);
        };
        return Gemm(engine, Field::real, kets.dim, kets.dim, live.count)
            .run(across_terms(live.only(weighted)), across_terms(live.only(kets)), IntoRealRows{packed, kets.dim});
    }
    // Line 2l stands for the first term of ket l and line 2l + 1 for the second.
    const auto blend = [&](Index line, Index first, Index n, float* target, float of_re, float of_im) {
        const float inverse = 1 / kets.norms[live[line / 2]], *const ket = kets.row(live[line / 2]) + 2 * first;
        for (Index i = 0; i < n; i += W) {
            const Complex value = load_complex(ket + 2 * i, n - i);
            store(target + i, value.re * inverse * of_re + value.im * inverse * of_im);
        }
    };
    const auto left = [&](Index line, Index first, Index n, float* target, float*) {
        const float c = coefficients[live[line / 2]];
        blend(line, first, n, target, line % 2 ? -c : c, c);
    };
    const auto right = [&](Index line, Index first, Index n, float* target, float*) {
        blend(line, first, n, target, line % 2 ? 0 : 1, line % 2 ? 1 : 0);
    };
    Gemm(engine, Field::real, kets.dim, kets.dim, 2 * live.count)
        .run(across_terms(left), across_terms(right), IntoRealRows{packed, kets.dim});
}

// Each row of `images` becomes `scale` times the Hermitian matrix applied to a unit ket, or for a real ket its real
// part. The rows of zero kets may be left as they are.
inline void apply(Engine engine, const float* hermitian, float scale, const Kets& kets, Index count, float* images) {
    const auto directly = [&](auto field, auto size) {
        apply_to_short<field, size>(hermitian, scale, kets, count, images);
    };
    if (if_short(engine, kets, count, directly)) return;
    // The product need not form U + U† here, so it overtakes the skinny kernel at fewer kets.
    if (is_skinny(count + 3, kets.dim)) return apply_skinny(engine.threads, hermitian, scale / 2, kets, count, images);
    const LiveTokens live(kets, count);
    const ComplexRows rows{hermitian, kets.dim, scale, -scale};
    Gemm(engine, kets.field(), live.count, kets.dim, kets.dim)
        .run(along_terms(live.only(kets)), across_terms(rows), live.into(images, kets));
}

// Like `apply`, for the matrix U + U† of any U. `scratch` holds 2 packed_floats(count, dim) floats.
inline void apply_with_adjoint(Engine engine, const float* matrix, float scale, const Kets& kets, Index count,
                               float* scratch, float* images) {
    if (is_skinny(count, kets.dim)) return apply_skinny(engine.threads, matrix, scale, kets, count, images);
    add_adjoint(engine.threads, matrix, kets.dim, scratch);
    apply(engine, scratch, scale, kets, count, images);
}

inline Index work_of(const Mixture& mixture) {
    return mixture.dim * (mixture.dim * (2 + mixture.tokens / 16) + 4 * mixture.tokens);
}

inline Index packed_floats(Index count, Index dim) { return is_skinny(count, dim) ? 0 : dim * dim; }
// matrix = Σ c ψ ψ†. `scratch` holds packed_floats(count, dim) floats.
inline void outer_sum(Engine engine, const Kets& kets, const float* coefficients, Index count, float* scratch,
                      float* matrix) {
    if (is_skinny(count, kets.dim)) return outer_sum_skinny(engine.threads, kets, coefficients, count, matrix);
    gram(engine, kets, coefficients, count, scratch);
    unpack(engine.threads, scratch, kets.dim, matrix);
}

// Finds the norms and the coefficients of one state's kets, and returns the kets.
inline Kets prepare_mixture(const Mixture& mixture, Index state, int threads, float* coefficients) {
    const Index first = state * mixture.tokens;
    const Kets kets = mixture.kets.from(first);
    kets.find_norms(threads, mixture.tokens, mixture.mask ? mixture.mask + first : nullptr);
    mixture.weigh(state, coefficients);
    return kets;
}

// Computes the gradients of all kets and weights. find_images(state, engine, kets, scratch, images) must apply twice
// the state's Hermitian upstream gradient to its unit kets, and may use `scratch_floats` of scratch memory.
inline void pull_back_mixtures(const Mixture& mixture, Index scratch_floats,
                               Callback<void(Index, Engine, const Kets&, float*, float*)> find_images) {
    const Index tokens = mixture.tokens, floats = tokens * mixture.kets.floats();
    float* const gradient = mixture.kets_gradient;
    const Index own_floats = 3 * tokens + (gradient ? 0 : floats);
    for_each_state(mixture, work_of(mixture), scratch_floats + own_floats,
                   [&](Index state, Engine engine, float* scratch) {
                       float* const own = scratch + scratch_floats;
                       float* const images = gradient ? gradient + state * floats : own + 3 * tokens;
                       find_images(state, engine, mixture.kets.from(state * tokens), scratch, images);
                       mixture.finish(state, images, own);
                   });
}

// Fills the packed matrix of each state.
inline void pack_mixtures(const Mixture& mixture, float* packed) {
    for_each_state(mixture, work_of(mixture), mixture.tokens, [&](Index state, Engine engine, float* scratch) {
        const Kets kets = prepare_mixture(mixture, state, engine.threads, scratch);
        gram(engine, kets, scratch, mixture.tokens, packed + state * mixture.dim * mixture.dim);
    });
}

inline void pull_back_packed(const Mixture& mixture, const float* upstream) {
    const Index square = mixture.dim * mixture.dim;
    const auto find_images = [&](Index state, Engine engine, const Kets& kets, float* matrix, float* images) {
        unpack(engine.threads, upstream + state * square, mixture.dim, matrix);
        apply(engine, matrix, 2, kets, mixture.tokens, images);
    };
    pull_back_mixtures(mixture, 2 * square, find_images);
}
