// Copies the rows of a learned matrix, and scales down the gradients of short rows.
#pragma once

#include "kets/kets.h"

// Runs body(offset of a row, that row, its row in `target`) for each row.
template <class Body>
void for_each_row(const Call& call, float* target, const Body& body) {
    const Index dim = call.size("dim");
    const float *const rows = call.operand("rows"), shortest = float(call.number("shortest"));
    parallel_ranges(call.threads, target ? call.size("batch") : 0, 2 * dim, [&](Index begin, Index end, int) {
        for (Index first = begin * dim; first < end * dim; first += dim)
            body(first, damped(rows + first, dim, shortest, target + first), target + first);
    });
}

inline void forward(const Call& call) {
    const Index bytes = call.size("dim") * sizeof(float);
    for_each_row(call, call.buffer("result"), [=](Index, DampedRow row, float* result) {
        if (row.values != result) copy_bytes(result, row.values, bytes);
    });
}

inline void backward(const Call& call) {
    const Index dim = call.size("dim");
    const float* const upstream = call.upstream("result");
    for_each_row(call, call.gradient("rows"), [=](Index first, DampedRow row, float* gradient) {
        scale_floats(upstream + first, row.damping, dim, gradient);
    });
}
