// `mixture_weights` for sets of any size, which start at the given offsets.
#pragma once

#include "kets/mixture.h"

inline Weighted sets_of(const Call& call) {
    Weighted sets(call);
    sets.cut(call.size("batch"), call.operand<Index>("offsets"));
    return sets;
}

inline void forward(const Call& call) {
    if (!call.size("batch")) return fill_zero(call.buffer("result"), call.size("tokens"));
    weigh_all(sets_of(call), call.buffer("result"));
}

inline void backward(const Call& call) {
    if (call.size("batch")) return weigh_all_backward(sets_of(call), call.upstream("result"), call.gradient("norms"));
    for (const char* const name : {"norms", "weights"})
        if (float* const gradient = call.gradient(name)) fill_zero(gradient, call.size("tokens"));
}
