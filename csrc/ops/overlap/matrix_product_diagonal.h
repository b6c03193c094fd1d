// The diagonal of ρσ, for the Hermitian parts ρ and σ of two dense matrices.
#pragma once

#include "binding/pass.h"
#include "kets/hermitian.h"

// The hardware prefetcher cannot follow a transpose, so the next matrix is fetched while this one is in use.
INLINE void fetch_row(const float* matrix, Index row, Index dim) {
    if (dim <= 128) prefetch(matrix + 2 * row * dim, 2 * dim);
}

// (ρσ)_dd = Σ_j ρ_dj conj(σ_dj).
inline void forward(const Call& call) {
    const Index dim = call.size("dim"), floats = 2 * dim * dim;
    const float *const first = call.operand("first"), *const second = call.operand("second");
    float* const result = call.buffer("result");
    for_each_state(Pass(call), 3 * floats, 2 * floats, [&](Index state, Engine engine, float* scratch) {
        add_adjoint(engine.threads, first + state * floats, dim, scratch, 0.5f);
        add_adjoint(engine.threads, second + state * floats, dim, scratch + floats, 0.5f);
        for (Index d = 0; d < dim; ++d) {
            Complex total = {};
            fetch_row(first + (state + 1) * floats, d, dim), fetch_row(second + (state + 1) * floats, d, dim);
            for (Index j = 0; j < 2 * dim; j += W) {
                const Vec ours = load(scratch + 2 * d * dim + j, 2 * dim - j);
                const Vec theirs = load(scratch + floats + 2 * d * dim + j, 2 * dim - j);
                total.re += ours * theirs, total.im += ours * times_i(theirs);
            }
            result[2 * (state * dim + d)] = sum(total.re), result[2 * (state * dim + d) + 1] = sum(total.im);
        }
    });
}

// For the upstream gradient g, the gradient of ρ_ij is σ_ij (g_i + conj(g_j)) / 2. That of σ_ij is ρ_ij times the
// conjugate factor.
inline void backward(const Call& call) {
    const Index dim = call.size("dim"), floats = 2 * dim * dim;
    const auto pull_back = [&, upstream = call.upstream("result")](const float* other, float im_sign, float* gradient) {
        if (!gradient) return;
        for_each_state(Pass(call), 3 * floats, 0, [&](Index state, Engine engine, float*) {
            const float* const g = upstream + 2 * state * dim;
            add_adjoint(engine.threads, other + state * floats, dim, gradient + state * floats, 0.25f);
            for (Index i = 0; i < dim; ++i) {
                fetch_row(other + (state + 1) * floats, i, dim), fetch_row(gradient + (state + 1) * floats, i, dim);
                float* const row = gradient + state * floats + 2 * i * dim;
                for (Index j = 0; j < dim; j += W) {
                    const Complex column = load_complex(g + 2 * j, dim - j);
                    const Complex factor = {g[2 * i] + column.re, (g[2 * i + 1] - column.im) * im_sign};
                    store_complex(row + 2 * j, load_complex(row + 2 * j, dim - j) * factor, dim - j);
                }
            }
        });
    };
    pull_back(call.operand("second"), 1, call.gradient("first"));
    pull_back(call.operand("first"), -1, call.gradient("second"));
}
