// The norm of each ket, which is zero for a masked one.
#pragma once

#include "kets/kets.h"

inline void forward(const Call& call) {
    const Kets kets = kets_of(call, "kets", call.buffer("result"), call.size("dim"));
    kets.find_norms(call.threads, call.size("batch"), call.operand<bool>("mask"));
}

inline void backward(const Call& call) {
    const Kets kets = kets_of(call, "kets", call.buffer("result"), call.size("dim"));
    const float* const upstream = call.upstream("result");
    float* const gradient = call.gradient("kets");
    const Index floats = kets.floats();
    parallel_ranges(call.threads, call.size("batch"), 2 * floats, [&](Index begin, Index end, int) {
        for (Index row = begin; row < end; ++row) {
            const float inverse = inverse_of(kets.norms[row]);
            for (Index i = 0; i < floats; i += W) {
                const Vec unit = inverse == 0 ? Vec{} : load(kets.row(row) + i, floats - i) * inverse;
                store(gradient + row * floats + i, unit * upstream[row], floats - i);
            }
        }
    });
}
