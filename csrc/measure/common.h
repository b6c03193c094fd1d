// The arguments that all measurements share, and the clamp that keeps their probabilities in [0, 1].
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"
#include "kets/mixture.h"

struct Measurement : Pass {
    const Index dim, operators = call.size("operators");
    const Scratch<float> norms{operators};
    const Kets vectors = kets_of(call, "vectors", norms, dim);
    const Index parts = vectors.real ? 1 : 2;  // floats in an entry; real vectors come only with real states
    float *result = call.buffer("result"), *const vectors_gradient = call.gradient("vectors");
    const float* upstream = call.upstream("result");

    Measurement(const Call& call, Index dim) : Pass(call), dim(dim) { vectors.find_norms(threads, operators); }
    explicit Measurement(const Call& call) : Measurement(call, call.size("dim")) {}

    // Removes rounding errors that leave [0, 1], as `confined` in qlayers/ops/formulas.py does.
    void clamp_probabilities() const {
        parallel_ranges(threads, batch, operators, [&](Index begin, Index end, int) {
            for (Index i = begin * operators, last = end * operators; i < last; i += W) {
                const Vec p = load(result + i, last - i);
                if (!any_above(absolute(p - 0.5f), 0.49999f)) continue;
                store(result + i, select(p < 0, Vec{}, select(p > 1, splat(1), p)), last - i);
            }
        });
    }

    void clamp_if_normalised(const Mixture& mixture) const {
        if (mixture.sums_to_one) clamp_probabilities();
    }
};
