// tr(ρσ) of a mixture with each of several others, from the inner products of their kets.
#pragma once

#include "gemm/dispatch.h"
#include "gemm/unpacked_rows.h"
#include "overlap/inner_products.h"
#include "overlap/inner_products_batched.h"

inline void forward(const Call& call) {
    const MixturePairsInLanes mixtures(call, call.size("positions"));
    float* const result = call.buffer("result");
    if (mixtures.is_faster()) return mixtures.find_overlaps(result);
    mixtures.for_each(1, [&](Index state, const MixturePairs::Pair& pair) {
        const Index width = pair.y.count;
        for (Index j = 0; j < width; j += W) {
            Vec total = {};
            for (Index i = 0; i < pair.x.rows.count; ++i) {
                const Vec product = load(pair.products + i * width + j, width - j);
                total += product * pair.x.coefficients[i >> (pair.parts - 1)] * product;
            }
            store(pair.line + j, total * load(pair.y.coefficients + j));
        }
        pair.y.for_each_state([&](Index position, Index first, Index end) {
            double total = 0;
            for (Index j = first; j < end; ++j) total += pair.line[j];
            result[state * mixtures.positions + position] = float(total);
        });
    });
}

inline void backward(const Call& call) {
    const MixturePairsInLanes mixtures(call, call.size("positions"));
    const float* const upstream = call.upstream("result");
    if (mixtures.is_faster()) return mixtures.pull_back(upstream);
    mixtures.for_each(1, [&](Index state, const MixturePairs::Pair& pair) {
        pair.y.for_each_state([&](Index position, Index first, Index end) {
            std::fill(pair.line + first, pair.line + end, 2 * upstream[state * mixtures.positions + position]);
        });
        if (pair.y.wanted()) {
            const Matrix shares = pair.weighed(pair.products, 0, true, pair.line).transposed();
            combine_rows(pair.engine, shares, pair.x.rows, pair.images.part(0, pair.y.count));
            pair.y.pull_back(pair.images);
        }
        if (!pair.x.wanted()) return;
        for (Index j = 0; j < pair.y.count; j += W)
            store(pair.line + j, load(pair.line + j) * load(pair.y.coefficients + j));
        pair.x.pull_back(pair.through_second(pair.weighed(pair.products, 0, false, pair.line)));
    });
}
