// The diagonal of ρσ for two mixtures, from the inner products of their kets.
#pragma once

#include "gemm/dispatch.h"
#include "gemm/unpacked_rows.h"
#include "overlap/inner_products.h"

// (ρσ)_dd = Σ_r c_r x_r[d] conj((σ x_r)[d]).
inline void forward(const Call& call) {
    const MixturePairs mixtures(call, 1);
    const Index dim = mixtures.first.dim;
    float* const result = call.buffer("result");
    mixtures.for_each(1, [&](Index state, const MixturePairs::Pair& pair) {
        const AlignedRows images = pair.through_second(pair.weighed(pair.products, 0, false, pair.y.coefficients));
        for (Index i = 0; i < dim; i += W) {
            Complex total = {};
            for (Index r = 0; r < pair.x.count; ++r) {
                const float *const ket = pair.x.rows[pair.parts * r], *const image = images[pair.parts * r];
                const float share = pair.x.coefficients[r];
                if (pair.parts == 1) total.re += load(ket + i) * share * load(image + i);
                else
                    total = total + load_complex(ket + 2 * i, dim - i) * share *
                                        conjugate(load_complex(image + 2 * i, dim - i));
            }
            store_complex(result + 2 * (state * dim + i), total, dim - i);
        }
    });
}

// Computes Γ source, or Γ† source if `im_sign` is -1, for every `step`-th row, and adds `added` if it is given. Γ is
// diagonal. Real rows use only its real part.
inline void scale_by_diagonal(const float* gamma, Index dim, Index parts, float im_sign, const AlignedRows& source,
                              const AlignedRows& target, const AlignedRows* added, Index step) {
    const Index pitch = step * source.pitch();
    for (Index i = 0; i < source.floats; i += W) {
        Vec re, im = {};
        if (parts == 1) {
            re = load_complex(gamma + 2 * i, dim - i).re;
        } else {
            const Vec pairs = load(gamma + i, 2 * dim - i), swapped = shuffle<Swap<1>>(pairs, pairs);
            const Mask even = (lane_numbers() & 1) == 0;
            re = select(even, pairs, swapped);
            im = select(even, swapped, pairs) * im_sign;
        }
        for (Index at = i; at < source.count * source.pitch(); at += pitch) {
            const Vec value = load(source.data + at);
            const Vec turned = parts == 1 ? re * value : re * value + im * times_i(value);
            store(target.data + at, added ? turned + load(added->data + at) : turned);
        }
    }
}

// With Γ the upstream gradient as a diagonal matrix and u = Γ† x, the images are Γσx + σu and Γ†ρy + ρΓy.
inline void backward(const Call& call) {
    const MixturePairs mixtures(call, 1);
    const Index dim = mixtures.first.dim;
    const float* const upstream = call.upstream("result");
    mixtures.for_each(2, [&](Index state, const MixturePairs::Pair& pair) {
        const float* const gamma = upstream + 2 * state * dim;
        const Index height = pair.x.rows.count, width = pair.y.count;
        const AlignedRows turned = pair.x.rows.part(height, height);
        scale_by_diagonal(gamma, dim, pair.parts, -1, pair.x.rows, turned, nullptr, 1);
        dot_rows(pair.engine, turned, pair.y.rows, pair.others);
        if (pair.y.wanted()) {
            pair.weighed(pair.others, 0, true, nullptr);
            const Matrix shares = pair.weighed(pair.products, 1, true, nullptr).transposed();
            combine_rows(pair.engine, shares, pair.x.rows.part(0, 2 * height), pair.images.part(0, width));
            pair.y.pull_back(pair.images);
        }
        if (!pair.x.wanted()) return;
        pair.weighed(pair.products, 0, false, pair.y.coefficients);
        const AlignedRows both = pair.through_second(pair.weighed(pair.others, 1, false, pair.y.coefficients));
        const AlignedRows images = both.part(0, height), of_turned = both.part(height, height);
        scale_by_diagonal(gamma, dim, pair.parts, 1, images, images, &of_turned, pair.parts);
        pair.x.pull_back(images);
    });
}
