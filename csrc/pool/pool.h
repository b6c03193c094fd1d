// Pooling: each set's result is a weighted sum of the rows that its tokens pick.
//
// The backward pass is the same kind of sum, over the tokens sorted by row, so its order does not depend on the
// threads.
#pragma once

#include "kets/kets.h"
#include "kets/mixture.h"
#include "pool/segments.h"
#include "simd/row_sums.h"

// Here `batch` is the number of sets. A token's entry of `norms` is the size of its row, or zero if it picks none.
struct Pooling : Weighted {
    const Index rows = call.size("rows"), features = call.size("features");
    const float *const values = call.operand("values"), *const sizes = call.operand("sizes");
    const Index* const picks = call.operand<Index>("picks");
    float *const values_gradient = call.gradient("values"), *const sizes_gradient = call.gradient("sizes");
    const bool bounded = call.size("bounded");
    Scratch<float> coefficients, own_norms;

    Pooling(const Call& call, Index sets, const Index* starts) : Weighted(call) {
        cut(sets, starts);
        for (Index t = 0; t < count(); ++t)
            if (picks[t] >= rows) throw IdOutOfRange{picks[t], rows};
        coefficients.reserve(count());
        if (!norms) norms = own_norms.reserve(count());
    }

    Index work_per_set() const { return (features / 2 + 32) * (1 + count() / std::max<Index>(1, batch)); }
    const float* row_of(Index token) const { return values + picks[token] * features; }

    // Fills the norms and the coefficients of a set's tokens, and returns the total by which their weights were
    // divided.
    double prepare(Index set) const {
        for (Index t = begin(set); !call.backward && t < begin(set + 1); ++t)
            norms[t] = picks[t] < 0 ? 0 : sizes ? sizes[picks[t]] : 1;
        return weigh(set, coefficients + begin(set));
    }

    // Pools the features [first, first + n) of a set.
    void pool(Index set, Index first, Index n, float* target) const {
        WeightedSum sum(target, n);
        for (Index t = begin(set); t < begin(set + 1); ++t)
            if (norms[t] != 0) sum.add(row_of(t) + first, coefficients[t]);
        sum.finish();
        for (Index i = 0; bounded && i < n; i += W) {
            const Vec p = load(target + i, n - i);
            store(target + i, select(p > 1, splat(1), p), n - i);
        }
    }

    bool wants_dots() const { return weights_gradient || (sizes_gradient && by_norm); }

    // `gradients` holds those of the tokens' norms, as `weigh_backward` leaves them.
    void sum_into_sizes(const float* gradients) const {
        if (!sizes_gradient) return;
        fill_zero(sizes_gradient, rows);
        for (Index t = 0; by_norm && t < count(); ++t)
            if (norms[t] != 0) sizes_gradient[picks[t]] += gradients[t];
    }

    void forward() const {
        float* const result = call.buffer("result");
        parallel_ranges(threads, batch, work_per_set(), [&](Index first, Index last, int) {
            for (Index set = first; set < last; ++set) {
                for (Index t = begin(set + 1); set + 1 < last && t < std::min(begin(set + 2), begin(set + 1) + 32); ++t)
                    if (picks[t] >= 0) prefetch(row_of(t), std::min<Index>(features, 64));
                prepare(set), pool(set, 0, features, result + set * features);
            }
        });
    }

    void backward() const {
        const float* const upstream = call.upstream("result");
        const Scratch<float> gradients(count());
        const Scratch<const float*> grads(count());
        if (weights_gradient && !batch) fill_zero(weights_gradient, offsets ? tokens : 0);
        parallel_ranges(threads, batch, work_per_set(), [&](Index first, Index last, int) {
            for (Index set = first; set < last; ++set) {
                const double total = prepare(set);
                for (Index t = begin(set); t < begin(set + 1); ++t) grads[t] = upstream + set * features;
                if (!wants_dots()) continue;
                for (Index t = begin(set); t < begin(set + 1); ++t)
                    gradients[t] = norms[t] == 0 ? 0 : scaled_dot(row_of(t), 1, grads[t], features);
                weigh_backward(set, coefficients + begin(set), total, gradients + begin(set));
            }
        });
        sum_into_sizes(gradients);
        if (!values_gradient) return;
        const Segments segments(picks, count(), rows, [&](Index t) { return norms[t] != 0; });
        const Index work = features * (1 + count() / std::max<Index>(1, rows));
        parallel_ranges(threads, rows, work, [&](Index first, Index last, int) {
            for (Index row = first; row < last; ++row) {
                WeightedSum sum(values_gradient + row * features, features);
                for (const Index t : segments[row]) sum.add(grads[t], coefficients[t]);
                sum.finish();
            }
        });
    }
};
