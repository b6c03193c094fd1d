// Real matrix products for operands that are already in cache. Unlike `Gemm` they pack nothing, so one copy of a matrix
// serves both as it is and transposed.
#pragma once

#include "simd/vec.h"

// A left operand. It is read one number at a time, so it may have any strides.
struct Entries {
    const float* data;
    Index row_step, term_step;
};

// A matrix whose rows are padded to whole vectors.
struct Panel {
    float* data;
    Index pitch;

    float* operator[](Index row) const { return data + row * pitch; }
    Panel from(Index row, Index column) const { return {data + row * pitch + column, pitch}; }
    Entries entries() const { return {data, pitch, 1}; }
    Entries transposed() const { return {data, 1, pitch}; }
};

constexpr Index DEPTH = 128;  // the terms of one pass, few enough that a strip stays in the L1 cache

// Computes a strip of the result, `Height` rows at a time. The remaining rows take smaller tiles.
template <int Height, int Vectors>
void multiply_strip(Index rows, Index terms, Entries left, Panel right, Panel result, bool add) {
    for (; rows >= Height; rows -= Height, left.data += Height * left.row_step, result.data += Height * result.pitch) {
        Vec totals[Height][Vectors] = {};
        const float *entries = left.data, *line = right.data;
        for (Index term = 0; term < terms; ++term, entries += left.term_step, line += right.pitch) {
            Vec columns[Vectors];
#pragma GCC unroll 4
            for (int j = 0; j < Vectors; ++j) columns[j] = load(line + j * W);
#pragma GCC unroll 8
            for (int i = 0; i < Height; ++i) {
                const Vec entry = splat(entries[i * left.row_step]);
#pragma GCC unroll 4
                for (int j = 0; j < Vectors; ++j) totals[i][j] += entry * columns[j];
            }
        }
        float* target = result.data;
#pragma GCC unroll 8
        for (int i = 0; i < Height; ++i, target += result.pitch) {
#pragma GCC unroll 4
            for (int j = 0; j < Vectors; ++j)
                store(target + j * W, add ? load(target + j * W) + totals[i][j] : totals[i][j]);
        }
    }
    if constexpr (Height > 1) {
        if (rows) multiply_strip<(Height > 4 ? 4 : Height / 2), Vectors>(rows, terms, left, right, result, add);
    }
}

// result = left · right, or result += left · right with `add`. Columns are computed up to the next multiple of W.
inline void multiply_panels(Index rows, Index columns, Index terms, Entries left, Panel right, Panel result, bool add) {
    constexpr Index WIDEST = QLAYERS_REGISTERS / 8;
    for (Index term = 0; term < terms || (term == 0 && !add); term += DEPTH) {
        const Entries some = {left.data + term * left.term_step, left.row_step, left.term_step};
        for (Index column = 0; column < columns; column += WIDEST * W) {
            const Index vectors = std::min(WIDEST, ceil_div(columns - column, W));
            auto strip = vectors == 1 ? multiply_strip<8, 1> : multiply_strip < WIDEST == 2 ? 6 : 8, 2 > ;
            if constexpr (WIDEST > 2) {
                if (vectors > 2) strip = vectors == 3 ? multiply_strip<8, 3> : multiply_strip<6, 4>;
            }
            strip(rows, std::min(DEPTH, terms - term), some, right.from(term, column), result.from(0, column),
                  add || term > 0);
        }
    }
}

// Transposes a [rows, columns] matrix. It writes whole W x W tiles, which it pads with zeros.
inline void transpose_panel(Index rows, Index columns, Panel source, Panel target) {
    for (Index row = 0; row < rows; row += W) {
        for (Index column = 0; column < columns; column += W) {
            Vec square[W];
#pragma GCC unroll 16
            for (int i = 0; i < W; ++i)
                square[i] = row + i < rows ? load(source[row + i] + column, columns - column) : Vec{};
            transpose(square);
#pragma GCC unroll 16
            for (int i = 0; i < W; ++i) store(target[column + i] + row, square[i]);
        }
    }
}
