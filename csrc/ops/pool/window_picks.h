// Lays out the picks of a sequence's tokens in sliding windows of several lengths, padded with -1.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const Index tokens = call.size("tokens"), windows = call.size("windows"), longest = call.size("longest");
    const Index *const picks = call.operand<Index>("picks"), *const lengths = call.operand<Index>("lengths");
    Index* target = call.buffer<Index>("result");
    for (Index token = 0, count = call.size("batch") * tokens; token < count; ++token) {
        const Index left = tokens - token % tokens;
        for (Index window = 0; window < windows; ++window)
            for (Index k = 0; k < longest; ++k) *target++ = k < std::min(left, lengths[window]) ? picks[token + k] : -1;
    }
}
