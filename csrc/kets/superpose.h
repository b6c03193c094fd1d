// The superposition unit(Σ_l c_l unit(ket_l)) of tokens, which may be rows of embedding tables.
#pragma once

#include "kets/kets.h"
#include "kets/mixture.h"
#include "kets/polar_rows.h"
#include "simd/row_sums.h"

struct Superposition : Weighted {
    using Weighted::Weighted;
    const Index dim = call.size("dim");
    float *const result = call.buffer("result"), *const lengths = call.buffer("lengths");
    const float* const upstream = call.upstream("result");
};

inline void superpose(const Superposition& sum, const Tokens& all) {
    const Index tokens = sum.tokens, dim = sum.dim, pitch = padded(dim);
    const auto add_up = [&](Index state, const TokenSource& source, float* scratch) {
        const Index first = state * tokens;
        float *const norms = sum.norms + first, *const softmax = scratch + 4 * pitch;
        if (sum.by_norm) {
            for (Index l = 0; l < tokens; ++l)
                norms[l] = all.is_live(first + l) ? source.read(source.row_of(first + l)).norm() : 0;
            sum.weigh(state, softmax);
        }
        RowSum rows(scratch, 2 * pitch);
        for (Index l = 0; l < tokens; ++l) {
            if (!all.is_live(first + l)) {
                norms[l] = 0;
                continue;
            }
            source.prefetch_token(first + l + 1);
            const Token token = source.read(source.row_of(first + l));
            if (!sum.by_norm) norms[l] = token.norm();
            if (norms[l] == 0) continue;
            const float weight = sum.by_norm ? softmax[l] : sum.weight(first + l);
            token.for_each_vector(1 / norms[l], [=, re = rows.group](Index i, Complex unit) {
                add_to(re + i, weight * unit.re);
                if (token.complex || token.phase) add_to(re + pitch + i, weight * unit.im);
            });
            rows.added();
        }
        const float* const total = rows.finish();
        const float inverse = inverse_of(sum.lengths[state] = norm_of(total, 2 * pitch));
        for (Index i = 0; i < dim; i += W) {
            const Complex unit = {load(total + i) * inverse, load(total + pitch + i) * inverse};
            store_complex(sum.result + 2 * (state * dim + i), unit, dim - i);
        }
    };
    for_each_with_source(all, sum.batch, 2 * (tokens + 1) * dim, 4 * pitch + tokens, add_up);
}

// The gradient of a state's sum before it was normalised.
inline void pull_back_sum(const Superposition& sum, Index state, float* target) {
    const Index floats = 2 * sum.dim;
    const float *const unit = sum.result + state * floats, *const upstream = sum.upstream + state * floats;
    const float inverse = inverse_of(sum.lengths[state]), along = scaled_dot(unit, 1, upstream, floats);
    if (inverse == 0) return fill_zero(target, floats);
    for (Index i = 0; i < floats; i += W)
        store(target + i, (load(upstream + i, floats - i) - along * load(unit + i, floats - i)) * inverse, floats - i);
}

// Stores a token's unit ket, interleaved.
inline void store_unit(const Token& token, float norm, float* target) {
    token.for_each_vector(1 / norm, [=](Index i, Complex unit) { store_complex(target + 2 * i, unit, W); });
}
