// The logarithm or the square root of each entry.
#pragma once

#include "simd/vec.h"

// To about one unit in the last place. With x = 2^e m and m near one, ln m = 2 artanh((m - 1) / (m + 1)).
INLINE Vec logarithm(Vec x) {
    if (lanes_of(~((x >= FLT_MIN) & (x <= FLT_MAX)))) {
        for (int lane = 0; lane < W; ++lane) x[lane] = std::log(x[lane]);
        return x;
    }
    const Mask exponent = Mask(Bits(x) - 0x3f3504f3u) >> 23;  // the constant is the root of a half
    const Vec f = Vec(Bits(x) - (Bits(exponent) << 23)) - 1, s = f / (f + 2), z = s * s;
    const Vec tail = z * (2 / 3.f + z * (2 / 5.f + z * (2 / 7.f + z * (2 / 9.f))));
    return __builtin_convertvector(exponent, Vec) * 0.693147181f + (f - s * (f - tail));
}

inline void forward(const Call& call) {
    const float* const values = call.operand("values");
    float* const result = call.buffer("result");
    const bool root = call.is("function", "sqrt");
    const Index count = call.size("entries");
    parallel_ranges(call.threads, ceil_div(count, W), 4 * W, [&](Index begin, Index end, int) {
        for (Index i = begin * W; i < std::min(count, end * W); i += W) {
            const Vec x = load(values + i, count - i);
            store(result + i, root ? square_root(x) : logarithm(x), count - i);
        }
    });
}
