// The density matrix Σ_l c_l ψ_l ψ_l† of a mixture. A float32 result is packed.
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"
#include "kets/mixture.h"
#include "kets/mixture_matrix.h"

inline void forward(const Call& call) {
    const Mixture mixture(call);
    float* const result = call.buffer("result");
    if (call.is("dtype", "float32")) return pack_mixtures(mixture, result);
    const Index tokens = mixture.tokens, dim = mixture.dim, packed = packed_floats(tokens, dim);
    for_each_state(mixture, work_of(mixture), packed + tokens, [&](Index state, Engine engine, float* scratch) {
        const Kets kets = prepare_mixture(mixture, state, engine.threads, scratch + packed);
        outer_sum(engine, kets, scratch + packed, tokens, scratch, result + 2 * state * dim * dim);
    });
}

inline void backward(const Call& call) {
    const Mixture mixture(call);
    const float* const upstream = call.upstream("result");
    if (call.is("dtype", "float32")) return pull_back_packed(mixture, upstream);
    const Index tokens = mixture.tokens, dim = mixture.dim;
    const auto find_images = [&](Index state, Engine engine, const Kets& kets, float* scratch, float* images) {
        apply_with_adjoint(engine, upstream + 2 * state * dim * dim, 1, kets, tokens, scratch, images);
    };
    pull_back_mixtures(mixture, 2 * packed_floats(tokens, dim), find_images);
}
