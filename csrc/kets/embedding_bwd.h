// Gradients of tables. The tokens of each row are summed in their own order, and the row's sines and cosines are
// taken once, however often it occurs.
#pragma once

// Where there are norms, zero stands for the tokens that do not count.
inline Segments segments_of(const TableRows& all, const float* norms) {
    return {all.ids, all.count, all.rows, [&](Index t) { return norms ? norms[t] != 0 : all.counts(t); }};
}

// Token t pulls on its ket with coefficients[t] times row t / L of `pulls`. Null coefficients mean plain `polar`.
inline void sum_into_tables(const TableRows& all, const Segments& segments, const float* pulls, const float* norms,
                            const float* coefficients, const float* norm_gradients) {
    const Index tokens = all.count / std::max<Index>(1, all.batch), floats = 2 * all.dim;
    const Index work = floats * (1 + all.count / std::max<Index>(1, all.rows));
    for_each_with_source(all, all.rows, work, padded(floats), [&](Index row, const Source& source, float* spare) {
        if (segments[row].empty()) {
            if (const Index gap = segments.gap_from(row)) source.clear_gradient(row, gap);
            return;
        }
        Combination sum(spare, floats);
        double norm_gradient = 0;
        for (const Index token : segments[row]) {
            sum.add(pulls + token / tokens * floats, coefficients ? coefficients[token] : 1);
            if (norm_gradients) norm_gradient += norm_gradients[token];
        }
        const float* const norm = coefficients ? norms + *segments[row].begin() : nullptr;
        source.pull_back(row, sum.finish(), 1, norm, float(norm_gradient));
    });
}
