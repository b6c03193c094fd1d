// Keeps the rows that a mask selects. The others become zero, or -1 if they are indices.
#pragma once

#include "simd/vec.h"

template <class Word>
void select_rows(const Call& call, Word outside) {
    const Word* const values = call.operand<Word>("values");
    const bool* const mask = call.operand<bool>("mask");
    Word* const result = call.buffer<Word>("result");
    const Index width = call.size("features") * call.floats_per_entry("values");
    parallel_ranges(call.threads, call.size("batch"), width - 28, [&](Index begin, Index end, int) {
        for (Index row = begin; row < end; ++row) {
            if (width == 1) result[row] = mask[row] ? values[row] : outside;
            else if (mask[row]) std::copy_n(values + row * width, width, result + row * width);
            else std::fill_n(result + row * width, width, outside);
        }
    });
}

inline void forward(const Call& call) {
    if (call.dtype("values") == Dtype::int64) return select_rows<Index>(call, -1);
    call.dtype("values") == Dtype::boolean ? select_rows(call, false) : select_rows(call, 0.f);
}
