// The observed symbols of a batch of sequences, and the rounding bounds that hmm_filter and ket_filter share.
#pragma once

#include "binding/pass.h"

struct Outcomes : Pass {
    const Index tokens = call.size("tokens"), dim = call.size("dim"), symbols;
    const bool* const mask = call.operand<bool>("mask");
    const Index* const outcomes;     // null if there is one symbol
    std::vector<Index> slots, used;  // `used` lists the symbols that occur; `slots` indexes it, or is -1

    Outcomes(const Call& call, Index symbols, const Index* outcomes)
        : Pass(call), symbols(symbols), outcomes(outcomes), slots(symbols, outcomes ? -1 : 0) {
        if (!outcomes) used.push_back(0);
        for (Index token = 0; outcomes && token < batch * tokens; ++token) {
            if (!is_live(token)) continue;
            const Index symbol = outcomes[token];
            if (symbol < 0 || symbol >= symbols) throw IdOutOfRange{symbol, symbols};
            if (slots[symbol] < 0) slots[symbol] = used.size(), used.push_back(symbol);
        }
    }

    bool is_live(Index token) const { return !mask || mask[token]; }
    Index slot(Index token) const { return outcomes ? slots[outcomes[token]] : 0; }
};

// The rounding margin of a step with `count` operators, and the least probability that is not mere rounding. `reach` is
// the probability if no terms cancelled, and `squares` is the sum of all |K_ij|². qlayers/ops/sequence/hmm_filter.py
// gives the reasons.
inline double margin_of(Index dim, Index count) { return 2 * DBL_EPSILON * double(dim + count); }
inline double least_probability(double reach, double squares, double margin) {
    const double rounding = FLT_EPSILON;
    return std::min(64 * rounding * rounding * squares, rounding * reach) + 8 * margin * reach + FLT_MIN;
}
