// The sum of two tensors of the same shape.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const float *const first = call.operand("first"), *const second = call.operand("second");
    float* const result = call.buffer("result");
    const Index floats = call.size("entries") * call.floats_per_entry("first");
    constexpr Index STRETCH = 1024;
    parallel_ranges(call.threads, ceil_div(floats, STRETCH), 2 * STRETCH, [&](Index begin, Index end, int) {
        for (Index i = begin * STRETCH; i < std::min(floats, end * STRETCH); i += W)
            store(result + i, load(first + i, floats - i) + load(second + i, floats - i), floats - i);
    });
}
