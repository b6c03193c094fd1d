// Measures a mixture ket by ket: p_g = Σ_l c_l |<v_g|ψ_l>|².
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"
#include "kets/mixture.h"
#include "measure/kets.h"
#include "measure/kets_few_vectors.h"

inline void forward(const Call& call) {
    const Mixture mixture(call);
    const BornRule born(call, mixture.tokens, mixture.dim);
    if (has_few_vectors(born)) {
        few_vectors_forward(born, mixture);
    } else {
        const Scratch<float> coefficients(born.batch * born.tokens);
        mixture.kets.find_norms(born.threads, born.batch * born.tokens, mixture.mask);
        weigh_all(mixture, coefficients);
        apply_born_rule(born, LiveTokens(mixture.kets, born.batch * born.tokens), mixture.kets.field(), mixture.kets,
                        coefficients);
    }
    born.clamp_if_normalised(mixture);
}

inline void backward(const Call& call) {
    const Mixture mixture(call);
    const BornRule born(call, mixture.tokens, mixture.dim);
    if (has_few_vectors(born)) return few_vectors_backward(born, mixture);
    const Index tokens = born.tokens, count = born.batch * tokens, floats = mixture.kets.floats();
    const LiveTokens live(mixture.kets, count);
    const Scratch<float> coefficients(count);
    if (float* const gradient = mixture.kets_gradient) {
        pull_back_unit_kets(born, live, mixture.kets, gradient);
        for_each_state(born, 2 * tokens * floats, 3 * tokens, [&](Index state, Engine, float* scratch) {
            mixture.finish(state, gradient + state * tokens * floats, scratch);
        });
    } else if (mixture.weights_gradient) {  // the weights alone need no matrix product
        pull_back_coefficients(born, mixture, coefficients, Scratch<float>(count));
    }
    if (!born.vectors_gradient) return;
    weigh_all(mixture, coefficients);
    pull_back_vectors(born, live, mixture.kets.field(), mixture.kets, coefficients);
}
