// `embedding` followed by `superpose`, without storing the kets of the tokens.
#pragma once

#include "kets/embedding_bwd.h"
#include "kets/kets.h"
#include "kets/polar_rows.h"
#include "kets/superpose.h"
#include "pool/segments.h"

inline void forward(const Call& call) { superpose(Superposition(call), TableRows(call, call.size("tokens"))); }

inline void backward(const Call& call) {
    const Superposition sum(call);
    const TableRows all(call, sum.tokens);
    const Index tokens = sum.tokens, count = sum.batch * tokens, floats = 2 * sum.dim;
    const Segments segments = segments_of(all, sum.norms);
    const Scratch<float> grads(sum.batch * floats), coefficients(count), gradients(count);
    const Scratch<double> totals(sum.batch);
    parallel_ranges(sum.threads, sum.batch, floats + tokens, [&](Index begin, Index end, int) {
        for (Index state = begin; state < end; ++state) {
            pull_back_sum(sum, state, grads + state * floats);
            totals[state] = sum.weigh(state, coefficients + state * tokens);
        }
    });
    if (sum.by_norm || sum.weights_gradient) {
        fill_zero(gradients, count);
        const Index work = floats * count / std::max<Index>(1, all.rows);
        for_each_with_source(all, all.rows, work, 2 * padded(sum.dim),
                             [&](Index row, const TokenSource& source, float* unit) {
                                 if (segments[row].empty()) return;
                                 store_unit(source.read(row), sum.norms[*segments[row].begin()], unit);
                                 for (const Index t : segments[row])
                                     gradients[t] = scaled_dot(unit, 1, grads + t / tokens * floats, floats);
                             });
        for (Index state = 0; state < sum.batch; ++state)
            sum.weigh_backward(state, coefficients + state * tokens, totals[state], gradients + state * tokens);
    }
    if (all.amplitude_gradient || all.phase_gradient)
        sum_into_tables(all, segments, grads, sum.norms, coefficients, sum.by_norm ? &gradients[0] : nullptr);
}
