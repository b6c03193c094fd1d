// Measures dense matrices by dot products with the projectors v_g v_g†.
#pragma once

#include "binding/pass.h"
#include "gemm/blocked.h"
#include "kets/mixture_matrix.h"
#include "measure/common.h"
#include "measure/matrices.h"

// Packs the matrices' Hermitian parts and passes them to `body` in pieces. A piece is large enough to be worth building
// the projectors for and, if the matrices are small, small enough to stay in the cache. `room` is null, or memory for
// the whole batch.
template <class Body>
void for_each_piece(const Measurement& all, float* room, const Body& body) {
    const float* const matrices = all.call.operand("matrices");
    const Index square = all.dim * all.dim;
    const Index most = std::max<Index>(256, all.threads * (Index(1) << 19) / std::max<Index>(1, square));
    const Index size = all.batch ? ceil_div(all.batch, ceil_div(all.batch, most)) : 1;
    const Scratch<float> own(room ? 0 : size * square);
    float* const packed = room ? room : own;
    Pass piece = all;
    for (Index first = 0; first < all.batch; first += size) {
        piece.batch = std::min(size, all.batch - first);
        for_each_state(piece, 3 * square, 0, [&](Index state, Engine engine, float*) {
            const float* const matrix = matrices + 2 * (first + state) * square;
            if (all.dim <= 64) prefetch(matrix + 2 * square, 2 * square);
            pack_hermitian_part(engine.threads, matrix, all.dim, packed + state * square);
        });
        body(PackedStates{packed, first, piece.batch});
    }
}

inline void forward(const Call& call) {
    const Measurement all(call);
    const VectorColumns columns(all);
    for_each_piece(all, nullptr, [&](PackedStates states) { measure_packed(all, columns, states); });
}

inline void backward(const Call& call) {
    const Measurement all(call);
    const Index square = all.dim * all.dim;
    float* const gradient = call.gradient("matrices");
    if (all.vectors_gradient) pull_back_projectors(all, [&](const auto& body) { for_each_piece(all, gradient, body); });
    if (!gradient || !square) return;
    // For few vectors, building their complex projectors costs less than unpacking every state's gradient.
    if (all.operators <= 32 && all.batch >= 8 * all.operators) {
        const Scratch<float> projectors(2 * all.operators * square + packed_floats(1, all.dim));
        const float one = 1;
        for (Index g = 0; g < all.operators; ++g)
            outer_sum(all.engine, all.vectors.from(g), &one, 1, projectors + 2 * all.operators * square,
                      projectors + 2 * g * square);
        return Gemm(all.engine, Field::real, all.batch, 2 * square, all.operators)
            .run(along_terms(RealRows{all.upstream, all.operators}), across_terms(RealRows{projectors, 2 * square}),
                 IntoRealRows{gradient, 2 * square});
    }
    sum_projectors(all, gradient, 2 * square);  // each packed gradient is unpacked within its own matrix
    for_each_state(all, 4 * square, square, [&](Index state, Engine engine, float* scratch) {
        copy_bytes(scratch, gradient + 2 * state * square, square * sizeof(float));
        unpack(engine.threads, scratch, all.dim, gradient + 2 * state * square);
    });
}
