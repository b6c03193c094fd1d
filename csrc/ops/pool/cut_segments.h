// Lays out the picks of sets of any size in rows of equal length, padded with -1. Each set starts a new row.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const Index tokens = call.size("tokens"), sets = call.size("batch");
    const Index pieces = call.size("pieces"), length = call.size("length");
    const Index *const picks = call.operand<Index>("picks"), *const offsets = call.operand<Index>("offsets");
    Index *const result = call.buffer<Index>("result"), *const owners = call.buffer<Index>("owners");
    Index *const firsts = call.buffer<Index>("firsts"), piece = 0;
    std::fill_n(result, pieces * length, -1), std::fill_n(owners, pieces, sets - 1);
    for (Index set = 0; set < sets; ++set) {
        const Index begin = offsets[set], end = set + 1 < sets ? offsets[set + 1] : tokens;
        if (begin < 0 || begin > end || end > tokens) throw BadOffsets{};
        const Index rows = std::max<Index>(1, ceil_div(end - begin, std::max<Index>(1, length)));
        const Index room = std::clamp<Index>(pieces - piece, 0, rows);
        if (room) std::copy_n(picks + begin, std::min(end - begin, room * length), result + piece * length);
        if (room) std::fill_n(owners + piece, room, set);
        firsts[set] = piece, piece += rows;
    }
}
