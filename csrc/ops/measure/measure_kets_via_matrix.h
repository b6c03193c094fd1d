// Measures a mixture by forming its packed density matrix.
#pragma once

#include "binding/pass.h"
#include "gemm/blocked.h"
#include "kets/kets.h"
#include "kets/mixture.h"
#include "kets/mixture_matrix.h"
#include "measure/common.h"
#include "measure/matrices.h"

inline void forward(const Call& call) {
    const Mixture mixture(call);
    const Measurement all(call);
    float* const matrices = call.buffer("matrices");
    pack_mixtures(mixture, matrices);
    if (const PackedEntries entries(all); entries.triangle) {
        const Index square = all.dim * all.dim;
        for_each_state(all, square, 0,
                       [&](Index state, Engine, float*) { entries.keep_triangle(matrices + state * square); });
    }
    measure_packed(all, VectorColumns(all), {matrices, 0, all.batch});
    all.clamp_if_normalised(mixture);
}

inline void backward(const Call& call) {
    const Mixture mixture(call);
    const Measurement all(call);
    const Index square = all.dim * all.dim;
    if (all.vectors_gradient)
        pull_back_projectors(all, [&](const auto& body) { body(PackedStates{call.buffer("matrices"), 0, all.batch}); });
    if (!mixture.kets_gradient && !mixture.weights_gradient) return;
    const Scratch<float> packed(all.batch * square);
    sum_projectors(all, packed, square);
    if (!all.vectors.real) return pull_back_packed(mixture, packed);
    pull_back_mixtures(
        mixture, square, [&](Index state, Engine engine, const Kets& kets, float* matrix, float* images) {
            PackedEntries(all).expand(packed + state * square, matrix);
            const LiveTokens live(kets, mixture.tokens);
            Gemm(engine, Field::real, live.count, all.dim, all.dim)
                .run(along_terms(live.only(kets)), across_terms(RealRows{matrix, all.dim, 2}), live.into(images, kets));
        });
}
