// The coefficients of the kets in a mixture or superposition, and their gradients.
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"

// Sets of weighted tokens. qlayers/ops/formulas.py defines how each weighting turns weights into coefficients.
struct Weighted : Pass {
    using Pass::Pass;
    const Index tokens = call.size("tokens");
    const Index* offsets = nullptr;  // if they are given, `tokens` is the total over all states
    const bool by_norm = call.is("weighting", "norm"), by_length = call.is("weighting", "length");
    const bool sums_to_one = by_norm || call.is("weighting", "trace");
    const float* const weights = call.operand("weights");
    float *norms = call.buffer("norms"), *const weights_gradient = call.gradient("weights");

    // For an operation with several sets of tokens, which therefore have other names.
    Weighted(const Call& call, const char* tokens, const char* weights, const char* norms)
        : Pass(call),
          tokens(call.size(tokens)),
          weights(call.operand(weights)),
          norms(call.buffer(norms)),
          weights_gradient(call.gradient(weights)) {}

    // Splits the tokens into `sets` sets that begin at `starts`. If `starts` is null, the sets are equally large.
    void cut(Index sets, const Index* starts) {
        batch = sets, offsets = starts;
        for (Index set = 0; offsets && set < sets; ++set)
            if (begin(set) > begin(set + 1) || (set == 0 && offsets[0] != 0)) throw BadOffsets{};
    }

    Index count() const { return batch ? begin(batch) : 0; }
    Index begin(Index state) const { return !offsets ? state * tokens : state < batch ? offsets[state] : tokens; }
    float weight(Index token) const { return weights ? weights[token] : 1; }

    // Fills the coefficients of one state's unit kets, and returns the total by which their weights were divided.
    double weigh(Index state, float* coefficients) const {
        const Index first = begin(state), tokens = begin(state + 1) - first;
        const float* const own = norms + first;
        const float peak = by_norm && tokens ? *std::max_element(own, own + tokens) : 0;
        double total = 0;
        for (Index l = 0; l < tokens; ++l) {
            coefficients[l] = own[l] == 0 ? 0 : by_norm ? std::exp(own[l] - peak) : weight(first + l);
            if (by_length) coefficients[l] = coefficients[l] * own[l] * own[l];
            total += coefficients[l];
        }
        if (!sums_to_one) return 1;
        const double scale = total == 0 ? 0 : 1 / total;
        for (Index l = 0; l < tokens; ++l) coefficients[l] = float(coefficients[l] * scale);
        return total;
    }

    // `gradients` holds those of the coefficients, and is overwritten with those of the norms. The gradients of the
    // weights are stored too.
    void weigh_backward(Index state, const float* coefficients, double total, float* gradients) const {
        const Index first = begin(state), tokens = begin(state + 1) - first;
        double mean = 0;
        if (sums_to_one) {
            // The mass is one up to rounding, but that rounding would swamp the gradient when one token dominates.
            double mass = 0;
            for (Index l = 0; l < tokens; ++l) mean += double(coefficients[l]) * gradients[l], mass += coefficients[l];
            mean = mass == 0 ? 0 : mean / mass;
        }
        const double scale = total == 0 ? 0 : 1 / total;
        for (Index l = 0; l < tokens; ++l) {
            const double norm = norms[first + l], excess = norm == 0 ? 0 : gradients[l] - mean;
            if (weights_gradient) weights_gradient[first + l] = float(excess * (by_length ? norm * norm : scale));
            const double slope = by_norm ? coefficients[l] : by_length && norm != 0 ? 2 * norm * weight(first + l) : 0;
            gradients[l] = by_norm || by_length ? float(slope * excess) : 0;
        }
    }
};

inline void weigh_all(const Weighted& sets, float* coefficients) {
    parallel_ranges(sets.threads, sets.batch, 16 * sets.count() / std::max<Index>(1, sets.batch),
                    [&](Index first, Index last, int) {
                        for (Index set = first; set < last; ++set) sets.weigh(set, coefficients + sets.begin(set));
                    });
}

// The backward pass of `weigh_all`. `norms_gradient` may be null.
inline void weigh_all_backward(const Weighted& sets, const float* upstream, float* norms_gradient) {
    const Scratch<float> coefficients(sets.count()), scratch(norms_gradient ? 0 : sets.count());
    float* const gradients = norms_gradient ? norms_gradient : scratch;
    parallel_ranges(sets.threads, sets.batch, 32 * sets.count() / std::max<Index>(1, sets.batch),
                    [&](Index first, Index last, int) {
                        for (Index set = first; set < last; ++set) {
                            const Index begin = sets.begin(set);
                            std::copy(upstream + begin, upstream + sets.begin(set + 1), gradients + begin);
                            sets.weigh_backward(set, coefficients + begin, sets.weigh(set, coefficients + begin),
                                                gradients + begin);
                        }
                    });
}

// A batch of mixtures ρ = Σ_l c_l ψ_l ψ_l† of unit kets.
struct Mixture : Weighted {
    using Weighted::Weighted;
    const Index dim = call.size("dim");
    const bool* const mask = call.operand<bool>("mask");
    const Kets kets = kets_of(call, "kets", norms, dim);
    float* const kets_gradient = call.gradient("kets");

    Mixture(const Call& call, const char* name, const char* tokens, const char* weights, const char* mask,
            const char* norms, Index dim)
        : Weighted(call, tokens, weights, norms),
          dim(dim),
          mask(call.operand<bool>(mask)),
          kets(kets_of(call, name, this->norms, dim)),
          kets_gradient(call.gradient(name)) {}

    // Computes the gradients of one state's kets and weights. Each row of `images` holds 2 H ψ, for the Hermitian
    // upstream gradient H and the unit ket ψ, and is overwritten with that ket's gradient. `scratch` holds 3 floats for
    // each token.
    void finish(Index state, float* images, float* scratch) const {
        const Index floats = kets.floats();
        const Kets own = kets.from(state * tokens);
        float *const coefficients = scratch, *const along = scratch + tokens, *const gradients = scratch + 2 * tokens;
        const double total = weigh(state, coefficients);
        for (Index l = 0; l < tokens; ++l) gradients[l] = (along[l] = own.dot(l, images + l * floats)) / 2;
        weigh_backward(state, coefficients, total, gradients);
        for (Index l = 0; kets_gradient && l < tokens; ++l)
            own.pull_back(l, images + l * floats, along[l], coefficients[l], gradients[l]);
    }
};
