// Σ_r w_r X_r X_r† for matrices X_r, which is the state of kets whose later subsystems are traced out.
#pragma once

#include "binding/pass.h"
#include "gemm/dispatch.h"
#include "kets/kets.h"
#include "kets/mixture_matrix.h"
#include "simd/row_sums.h"

struct Reduction : Pass {
    using Pass::Pass;
    const Index tokens = call.size("tokens"), dim = call.size("dim"), terms = call.size("terms");
    const Index floats = 2 * dim * dim, work = tokens * dim * terms * (4 + dim / 8) + floats;
    const float *const factors = call.operand("factors"), *const weights = call.operand("weights");

    Matrix factor(const float* all, Index token) const {
        return Matrix{const_cast<float*>(all), false, dim, terms, dim * terms, terms, 1}[token];
    }
    Matrix square(float* data) const { return {data, false, dim, dim, 0, dim, 1}; }
};

inline void forward(const Call& call) {
    const Reduction all(call);
    const Index floats = all.floats;
    float* const result = call.buffer("result");
    for_each_state(all, all.work, 3 * padded(floats), [&](Index state, Engine engine, float* scratch) {
        RowSum total(scratch + padded(floats), padded(floats));
        for (Index token = state * all.tokens; token < (state + 1) * all.tokens; ++token) {
            const Matrix factor = all.factor(all.factors, token);
            multiply(engine, factor, factor.adjoint(), all.square(scratch));
            for (Index i = 0; i < floats; i += W)
                add_to(total.group + i, all.weights[token] * load(scratch + i, floats - i));
            total.added();
        }
        copy_bytes(result + state * floats, total.finish(), floats * sizeof(float));
    });
}

// With H = U + U† for the upstream gradient U, the gradient of a factor is w H X, and that of its weight is Re <X, H X>
// / 2.
inline void backward(const Call& call) {
    const Reduction all(call);
    const Index floats = 2 * all.dim * all.terms;
    const float* const upstream = call.upstream("result");
    float *const factors_gradient = call.gradient("factors"), *const weights_gradient = call.gradient("weights");
    for_each_state(all, all.work, all.floats + floats, [&](Index state, Engine engine, float* scratch) {
        add_adjoint(engine.threads, upstream + state * all.floats, all.dim, scratch);
        for (Index token = state * all.tokens; token < (state + 1) * all.tokens; ++token) {
            float* const image = factors_gradient ? factors_gradient + token * floats : scratch + all.floats;
            multiply(engine, all.square(scratch), all.factor(all.factors, token), all.factor(image, 0));
            if (weights_gradient)
                weights_gradient[token] = scaled_dot(all.factors + token * floats, 0.5f, image, floats);
            scale_floats(image, all.weights[token], floats, image);
        }
    });
}
