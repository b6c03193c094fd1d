// 1 / x, with a given value where x is subnormal or at most its floor. It also returns x with those entries zeroed.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const float *const values = call.operand("values"), *const floors = call.operand("floors");
    float *const result = call.buffer("result"), *const remaining = call.buffer("remaining");
    const float at_zero = float(call.number("at_zero"));
    for (Index i = 0, count = call.size("entries"); i < count; ++i) {
        const bool vanishes = std::abs(values[i]) < FLT_MIN || (floors && std::abs(values[i]) <= floors[i]);
        result[i] = vanishes ? at_zero : 1 / values[i], remaining[i] = vanishes ? 0 : values[i];
    }
}
