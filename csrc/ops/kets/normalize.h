// Unit kets and their norms. Both are zero for a ket that is zero or masked.
#pragma once

#include "kets/kets.h"

inline void forward(const Call& call) {
    const Kets kets = kets_of(call, "kets", call.buffer("norms"), call.size("dim"));
    const bool* const mask = call.operand<bool>("mask");
    float* const result = call.buffer("result");
    const Index floats = kets.floats();
    parallel_ranges(call.threads, call.size("batch"), 2 * floats, [&](Index begin, Index end, int) {
        const Index group = floats <= 16 * W ? 4 * W : 1;  // a group is still in the cache when it is scaled
        for (Index row = begin; row < end; ++row) {
            if ((row - begin) % group == 0)
                kets.from(row).find_norms(1, std::min(group, end - row), mask ? mask + row : nullptr);
            const float norm = kets.norms[row];
            if (norm == 0) fill_zero(result + row * floats, floats);
            else scale_floats(kets.row(row), 1 / norm, floats, result + row * floats);
        }
    });
}

inline void backward(const Call& call) {
    const Kets kets = kets_of(call, "kets", call.buffer("norms"), call.size("dim"));
    const float *const upstream = call.upstream("result"), *const of_norms = call.upstream("norms");
    float* const gradient = call.gradient("kets");
    const Index floats = kets.floats();
    parallel_ranges(call.threads, call.size("batch"), 3 * floats, [&](Index begin, Index end, int) {
        for (Index row = begin; row < end; ++row) {
            float* const target = gradient + row * floats;
            copy_bytes(target, upstream + row * floats, floats * sizeof(float));
            kets.pull_back(row, target, kets.dot(row, target), 1, of_norms[row]);
        }
    });
}
