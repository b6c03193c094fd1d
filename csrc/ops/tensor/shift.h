// Slices or zero-pads the last axis.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const Index parts = call.floats_per_entry("values");
    const Index width = parts * call.size("features"), length = parts * call.size("length");
    const Index before = parts * (call.size("pads") ? call.size("start") : -call.size("start"));
    const Index first = std::clamp<Index>(before, 0, length), last = std::clamp<Index>(before + width, first, length);
    const float* const values = call.operand("values");
    float* const result = call.buffer("result");
    parallel_ranges(call.threads, call.size("batch"), length, [&](Index begin, Index end, int) {
        if (length <= 4) {  // such as one part of each complex number; a call for each row would cost far more
            for (Index i = 0; i < length; ++i)
                for (Index row = begin; row < end; ++row)
                    result[row * length + i] = first <= i && i < last ? values[row * width + i - before] : 0;
            return;
        }
        for (Index row = begin; row < end; ++row) {
            float* const target = result + row * length;
            fill_zero(target, first), fill_zero(target + last, length - last);
            if (last > first) std::copy_n(values + row * width + first - before, last - first, target + first);
        }
    });
}
