// Marks the rows that are picked at least once.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const Index rows = call.size("rows"), *const picks = call.operand<Index>("picks");
    bool* const result = call.buffer<bool>("result");
    std::fill_n(result, rows, false);
    for (Index token = 0, count = call.size("tokens"); token < count; ++token)
        if (picks[token] >= 0 && picks[token] < rows) result[picks[token]] = true;
}
