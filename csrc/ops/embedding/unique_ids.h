// The distinct ids in order of first appearance, and each token's place among them. It uses a hash table with linear
// probing.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const Index count = call.size("tokens"), *const ids = call.operand<Index>("ids");
    const bool* const mask = call.operand<bool>("mask");
    Index *const rows = call.buffer<Index>("rows"), *const places = call.buffer<Index>("places"), found = 0;
    const Index padding = call.size("padding");
    int bits = 4;
    while ((Index(1) << bits) < 2 * count) ++bits;
    const Index size = Index(1) << bits;
    const Scratch<Index> slots(size);
    std::fill_n(&slots[0], size, -1);
    for (Index t = 0; t < count; ++t) {
        places[t] = -1;
        if (ids[t] < 0 || ids[t] == padding || (mask && !mask[t])) continue;
        Index slot = Index(std::uint64_t(ids[t]) * 0x9e3779b97f4a7c15u >> (64 - bits));
        while (slots[slot] >= 0 && rows[slots[slot]] != ids[t]) slot = (slot + 1) & (size - 1);
        if (slots[slot] < 0) rows[slots[slot] = found++] = ids[t];
        places[t] = slots[slot];
    }
    std::fill(rows + found, rows + count, -1);
    *call.buffer<Index>("count") = found;
}
