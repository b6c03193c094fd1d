// Moves values that rounding has left just outside [0, 1] onto that range, and scales them. The record in
// qlayers/ops/measure/clamp_probabilities.py says which values count as rounding.
#pragma once

#include "simd/vec.h"

// The diagonals of some matrices, in the record's layout. Null `data` stands for identity matrices.
struct Diagonals {
    const float* data;
    Index dim, width;

    float at(Index matrix, Index i) const { return data ? data[matrix * dim * width + i * (width + width / dim)] : 1; }
    double trace(Index matrix) const {
        double total = 0;
        for (Index i = 0; i < dim; ++i) total += at(matrix, i);
        return total;
    }
    float largest(Index matrix) const {
        float found = 0;
        for (Index i = 0; i < dim; ++i) found = std::max(found, std::abs(at(matrix, i)));
        return found;
    }
};

inline void forward(const Call& call) {
    const Index width = call.size("operators");
    const float* const values = call.operand("values");
    float* const result = call.buffer("result");
    const bool knows_terms = call.operand("states"), rounded = call.size("rounded"), any = call.is("bounds", "any");
    const Index dim = knows_terms ? call.size("dim") : 0;
    const Diagonals states = {call.operand("states"), dim, knows_terms ? call.size("columns") : 0};
    const Diagonals observables = {call.operand("observables"), dim,
                                   call.operand("observables") ? call.size("features") : 0};
    const float rounding = float(call.number("rounding")), scale = float(call.number("scale"));
    const float ceiling = call.is("bounds", "true") ? INFINITY : 1 + 4 * rounding;
    float largest = 0;
    for (Index g = 0; knows_terms && g < width; ++g) largest = std::max(largest, observables.largest(g));

    const auto terms = [&](Index row, Index g) {
        double total = 0;
        for (Index i = 0; i < dim; ++i) total += double(states.at(row, i)) * observables.at(g, i);
        const auto share = [](double trace) { return std::clamp(trace, 0.0, 1.0); };
        return std::max(total, 0.0) + (rounded ? share(states.trace(row)) * share(observables.trace(g)) : 0);
    };
    constexpr Index STRETCH = 4096;
    const Index stretches = ceil_div(width, STRETCH);
    parallel_ranges(
        call.threads, call.size("batch") * stretches, std::min(width, STRETCH), [&](Index begin, Index end, int) {
            for (Index item = begin; item < end; ++item) {
                const Index row = stretches == 1 ? item : item / stretches, first = (item - row * stretches) * STRETCH;
                float reach = -1;  // a bound on negative rounding errors, computed only for a row that needs it
                for (Index g = first; g < std::min(width, first + STRETCH); g += W) {
                    Vec p = load(values + row * width + g, width - g);
                    p = select((p > 1) & (p <= ceiling), splat(1), p);
                    if (!any) {
                        p = select(p < 0, Vec{}, p);
                    } else if (knows_terms && any_above(-p, 0)) {
                        if (reach < 0) reach = rounding * (1 + float(dim) * states.largest(row) * largest);
                        for (unsigned lanes = lanes_of((p < 0) & (p >= -reach)); lanes; lanes &= lanes - 1) {
                            const int lane = __builtin_ctz(lanes);
                            if (-p[lane] <= rounding * terms(row, g + lane)) p[lane] = 0;
                        }
                    }
                    store(result + row * width + g, p * scale, width - g);
                }
            }
        });
}
