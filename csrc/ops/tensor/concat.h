// Joins each row of one tensor with the same row of another.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const Index parts = call.floats_per_entry("first");
    const Index left = parts * call.size("features"), right = parts * call.size("columns");
    const float *const first = call.operand("first"), *const second = call.operand("second");
    float* const result = call.buffer("result");
    parallel_ranges(call.threads, call.size("batch"), left + right, [&](Index begin, Index end, int) {
        for (Index row = begin; row < end; ++row)
            std::copy_n(second + row * right, right,
                        std::copy_n(first + row * left, left, result + row * (left + right)));
    });
}
