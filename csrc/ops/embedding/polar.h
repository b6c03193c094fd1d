// Kets from amplitudes and phases: amplitude · exp(i phase).
#pragma once

#include "kets/polar_rows.h"
#include "simd/half_precision.h"

// Runs pass(tokens, index of the first entry). Without a mask the work is element-wise, so short rows are merged into
// long ones.
template <class Body>
void in_long_rows(Tokens all, const Body& pass) {
    constexpr Index LONG = 512;
    if (all.mask || all.batch < 2 || all.dim >= LONG) return pass(all, 0);
    const Index elements = all.batch * all.dim, done = elements / LONG * LONG;
    all.batch = elements / LONG, all.dim = LONG;
    pass(all, 0);
    all.batch = 1, all.dim = elements - done;
    for (void** array : {&all.amplitude, &all.phase, &all.amplitude_gradient, &all.phase_gradient})
        if (*array) *array = static_cast<char*>(*array) + done * bytes_of(all.dtype);
    pass(all, done);
}

inline void forward(const Call& call) {
    float* const kets = call.buffer("result");
    in_long_rows(Tokens(call, 1), [&](const Tokens& all, Index first) { store_kets(all, kets + 2 * first); });
}

inline void backward(const Call& call) {
    const float* const upstream = call.upstream("result");
    in_long_rows(Tokens(call, 1), [&](const Tokens& all, Index first) {
        for_each_with_source(all, all.batch, 6 * all.dim, 0, [&](Index token, const TokenSource& source, float*) {
            if (all.is_live(token)) source.pull_back(token, upstream + 2 * (first + token * all.dim), 1, nullptr, 0);
            else source.clear_gradient(token);
        });
    });
}
