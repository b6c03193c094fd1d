// The gradients of embedding tables. Each row sums over its tokens in a fixed order, and its sines and cosines are
// computed once, however often it occurs.
#pragma once

#include "kets/polar_rows.h"
#include "pool/segments.h"
#include "simd/row_sums.h"

// Groups the tokens by row. If `norms` is given, a norm of zero marks padding.
inline Segments segments_of(const TableRows& all, const float* norms) {
    return {all.ids, all.count, all.rows, [&](Index t) { return norms ? norms[t] != 0 : all.is_live(t); }};
}

// The gradient of token t's ket is coefficients[t] times row t / L of `grads`, for L tokens in each state. With null
// coefficients, the kets were neither normalised nor weighted.
inline void sum_into_tables(const TableRows& all, const Segments& segments, const float* grads, const float* norms,
                            const float* coefficients, const float* norm_gradients) {
    const Index tokens = all.count / std::max<Index>(1, all.batch), floats = 2 * all.dim;
    const Index work = floats * (1 + all.count / std::max<Index>(1, all.rows));
    for_each_with_source(all, all.rows, work, padded(floats),
                         [&](Index row, const TokenSource& source, float* scratch) {
                             if (segments[row].empty()) {
                                 if (const Index gap = segments.gap_from(row)) source.clear_gradient(row, gap);
                                 return;
                             }
                             WeightedSum sum(scratch, floats);
                             double norm_gradient = 0;
                             for (const Index token : segments[row]) {
                                 sum.add(grads + token / tokens * floats, coefficients ? coefficients[token] : 1);
                                 if (norm_gradients) norm_gradient += norm_gradients[token];
                             }
                             const float* const norm = coefficients ? norms + *segments[row].begin() : nullptr;
                             source.pull_back(row, sum.finish(), 1, norm, float(norm_gradient));
                         });
}
