// Transposes between consecutive items in memory and vectors that hold one item in each lane.
#pragma once

#include "simd/vec.h"

// Lane i of lanes[j] becomes float j of item i, for up to W items. It may write W - 1 vectors past the last.
inline void into_lanes(const float* items, Index count, Index floats, Vec* lanes) {
    for (Index first = 0; first < floats; first += W) {
        Vec square[W];
        if (count == W && first + W <= floats) {
#pragma GCC unroll 16
            for (int i = 0; i < W; ++i) square[i] = load(items + i * floats + first);
        } else {
#pragma GCC unroll 16
            for (int i = 0; i < W; ++i)
                square[i] = i < count ? load(items + i * floats + first, floats - first) : Vec{};
        }
        prefetch(items + W * (floats + first), W * W);  // the next items
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) lanes[first + i] = square[i];
    }
}

// The inverse of `into_lanes`. Masked stores are slow on some CPUs, so a whole vector is stored wherever its excess
// falls on later items, which are written afterwards.
inline void out_of_lanes(const Vec* lanes, Index count, Index floats, float* items) {
    for (Index first = round_up(floats, W) - W; first >= 0; first -= W) {
        Vec square[W];
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) square[i] = lanes[first + i];
        prefetch(items + W * (floats + first), W * W);
        transpose(square);
        if (floats < W && count == W) {
            float packed[W * W];
#pragma GCC unroll 16
            for (int i = 0; i < W; ++i) store(packed + i * floats, square[i]);
#pragma GCC unroll 16
            for (int i = 0; i < W; ++i)
                if (i < floats) store(items + i * W, load(packed + i * W));
            return;
        }
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i)
            if (i < count) store(items + i * floats + first, square[i], (count - i) * floats - first);
    }
}
