// The logarithm or the square root of each entry.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const float* const values = call.operand("values");
    float* const result = call.buffer("result");
    const bool root = call.is("function", "sqrt");
    parallel_ranges(call.threads, call.size("entries"), 0, [&](Index begin, Index end, int) {
        for (Index i = begin; i < end; ++i) result[i] = root ? std::sqrt(values[i]) : std::log(values[i]);
    });
}
