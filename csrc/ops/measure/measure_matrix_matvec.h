// Measures a few dense matrices by applying each to the vectors. For so few, building the projectors would cost more
// than it saves.
#pragma once

#include "binding/pass.h"
#include "kets/mixture_matrix.h"
#include "measure/common.h"

inline Index work_of_applying(const Measurement& all) {
    return all.dim * (all.dim * (2 + all.operators / 16) + 4 * all.operators);
}

inline void forward(const Call& call) {
    const Measurement all(call);
    const float* const matrices = call.operand("matrices");
    float* const kept = call.buffer("images");
    const Index operators = all.operators, floats = 2 * all.dim;
    for_each_state(all, work_of_applying(all), 2 * packed_floats(operators, all.dim),
                   [&](Index state, Engine engine, float* scratch) {
                       float* const images = kept + state * operators * floats;
                       apply_with_adjoint(engine, matrices + state * all.dim * floats, 0.5f, all.vectors, operators,
                                          scratch, images);
                       parallel_ranges(engine.threads, operators, 2 * floats, [&](Index begin, Index end, int) {
                           for (Index g = begin; g < end; ++g)
                               all.result[state * operators + g] = all.vectors.dot(g, images + g * floats);
                       });
                   });
}

inline void backward(const Call& call) {
    const Measurement all(call);
    const float* const kept = call.buffer("images");
    const Index operators = all.operators, floats = 2 * all.dim, square = all.dim * all.dim;
    if (float* const gradient = call.gradient("matrices")) {
        for_each_state(all, work_of_applying(all), packed_floats(operators, all.dim),
                       [&](Index state, Engine engine, float* scratch) {
                           outer_sum(engine, all.vectors, all.upstream + state * operators, operators, scratch,
                                     gradient + 2 * state * square);
                       });
    }
    if (!all.vectors_gradient) return;
    parallel_ranges(all.threads, operators, (all.batch + 2) * floats, [&](Index begin, Index end, int) {
        for (Index g = begin; g < end; ++g) {
            float* const gradient = all.vectors_gradient + g * floats;
            for (Index i = 0; i < floats; i += W) {
                Vec total = {};
                for (Index row = g; all.norms[g] != 0 && row < all.batch * operators; row += operators)
                    total += 2 * all.upstream[row] * load(kept + row * floats + i, floats - i);
                store(gradient + i, total, floats - i);
            }
            all.vectors.from(g).pull_back_all(1, 1, gradient);
        }
    });
}
