// The innermost loop of `Gemm`, which keeps a tile of up to MR rows and NR columns in registers. The block sizes have
// the names that BLIS gives them.
#pragma once

#include "simd/vec.h"

constexpr int MR = QLAYERS_REGISTERS == 32 ? 12 : 6;
constexpr int NR = 2 * W;
constexpr Index KC = 256;  // steps in a block; a step is one float32 term or two bfloat16 terms
constexpr Index MC = 96;   // rows of the left operand in a block
// Lines of the left block are an odd number of cache lines long, so that they spread over the cache sets.
constexpr Index ROW_PITCH = KC + 16, STEP_PITCH = MC + 16;

// The bfloat16 instructions are written in assembly, so that one level serves AVX-512 with and without them.
template <bool Bfloat16>
INLINE void multiply_add(Vec& total, Vec left, Vec right) {
#if QLAYERS_WIDTH == 16
    if constexpr (Bfloat16) {
        asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(left), "v"(right));
        return;
    }
#endif
    total += left * right;
}

// Rounds 2 W floats to bfloat16, with two neighbours in each lane.
INLINE Vec to_pairs([[maybe_unused]] Vec low, [[maybe_unused]] Vec high) {
    Vec pairs = {};
#if QLAYERS_WIDTH == 16
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs) : "v"(high), "v"(low));
#endif
    return pairs;
}

using Microkernel = void (*)(Index steps, const float* left, const float* right, float* result, Index pitch, bool add);

template <int Height, int Vectors, bool ByRow, bool Bfloat16>
void microkernel(Index steps, const float* left, const float* right, float* result, Index pitch, bool add) {
    Vec totals[Height][Vectors] = {};
#pragma GCC unroll 12
    for (int i = 0; i < Height; ++i) {
        __builtin_prefetch(result + i * pitch, 1);
        if (Vectors * W > 16) __builtin_prefetch(result + i * pitch + 16, 1);
    }
    const float* const end = right + steps * NR;
#pragma GCC unroll 2
    for (; right != end; right += NR, left += ByRow ? 1 : STEP_PITCH) {
        Vec columns[Vectors];
#pragma GCC unroll 2
        for (int j = 0; j < Vectors; ++j) columns[j] = load(right + j * W);
#pragma GCC unroll 12
        for (int i = 0; i < Height; ++i) {
            const Vec entry = splat(left[ByRow ? i * ROW_PITCH : i]);
#pragma GCC unroll 2
            for (int j = 0; j < Vectors; ++j) multiply_add<Bfloat16>(totals[i][j], entry, columns[j]);
        }
    }
#pragma GCC unroll 12
    for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 2
        for (int j = 0; j < Vectors; ++j) {
            float* target = result + i * pitch + j * W;
            store(target, add ? load(target) + totals[i][j] : totals[i][j]);
        }
    }
}

// At the edges of the result, a tile may have one or two thirds of the height, and one vector instead of two.
constexpr int HEIGHT_STEP = MR / 3;

template <bool ByRow, bool Bfloat16>
Microkernel pick_microkernel(Index rows, Index columns) {
    static constexpr Microkernel table[3][2] = {
        {microkernel<HEIGHT_STEP, 1, ByRow, Bfloat16>, microkernel<HEIGHT_STEP, 2, ByRow, Bfloat16>},
        {microkernel<2 * HEIGHT_STEP, 1, ByRow, Bfloat16>, microkernel<2 * HEIGHT_STEP, 2, ByRow, Bfloat16>},
        {microkernel<MR, 1, ByRow, Bfloat16>, microkernel<MR, 2, ByRow, Bfloat16>},
    };
    return table[(rows > HEIGHT_STEP) + (rows > 2 * HEIGHT_STEP)][columns > W];
}

INLINE Microkernel pick_microkernel(Index rows, Index columns, bool by_row, bool bfloat16) {
    if constexpr (W == 16) {
        if (bfloat16) return (by_row ? pick_microkernel<true, true> : pick_microkernel<false, true>)(rows, columns);
    }
    return by_row ? pick_microkernel<true, false>(rows, columns) : pick_microkernel<false, false>(rows, columns);
}
