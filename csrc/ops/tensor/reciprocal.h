// 1 / x, with a given value where x is subnormal or at most its floor. It also returns x with those entries zeroed.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const float *const values = call.operand("values"), *const floors = call.operand("floors");
    float *const result = call.buffer("result"), *const remaining = call.buffer("remaining");
    const float at_zero = float(call.number("at_zero"));
    const Index count = call.size("entries");
    for (Index i = 0; i < count; i += W) {
        const Vec x = load(values + i, count - i), size = absolute(x);
        const Mask vanishes = floors ? (size < FLT_MIN) | (size <= load(floors + i, count - i)) : size < FLT_MIN;
        store(result + i, Vec(select(vanishes, Bits(splat(at_zero)), Bits(1 / x))), count - i);
        store(remaining + i, Vec(Bits(x) & ~Bits(vanishes)), count - i);
    }
}
