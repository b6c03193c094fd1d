// Real products of rows that are in cache and padded with zeros to whole vectors. Nothing is packed or transposed,
// since for a few dozen rows that would cost as much as the arithmetic.
#pragma once

#include "binding/pass.h"
#include "gemm/dispatch.h"
#include "gemm/unpacked_panels.h"

struct AlignedRows {
    float* data;
    Index count, floats;

    // Rows that are a large power of two apart would compete for the same cache sets.
    static Index pitch_for(Index floats) { return padded(floats) + (padded(floats) % 256 ? 0 : W); }
    Index pitch() const { return pitch_for(floats); }
    float* operator[](Index row) const { return data + row * pitch(); }
    AlignedRows part(Index first, Index rows) const { return {(*this)[first], rows, floats}; }
    Matrix matrix() const { return {data, true, count, padded(floats), 0, pitch(), 1}; }
};

// `Gemm` is better on several threads, for rows that do not fit in the cache, and for the accuracy of a long sum.
inline bool prefers_gemm(Engine engine, const AlignedRows& rows) {
    return engine.threads > 1 || rows.count > 512 || rows.count * rows.floats > (1 << 17);
}

template <int Height>
void dot_rows(const AlignedRows& left, const AlignedRows& right, float* result) {
    const Index pitch = left.pitch(), floats = left.floats, count = right.count;
    const float *const rows = left.data, *const others = right.data;
    for (Index first = 0; first < count; first += 4) {
        const Index width = std::min<Index>(4, count - first);
        const float* columns[4];
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) columns[j] = others + (first + (j < width ? j : 0)) * pitch;
        Vec totals[4 * Height] = {};
        for (Index k = 0; k < floats; k += W) {
            Vec column[4];
#pragma GCC unroll 4
            for (int j = 0; j < 4; ++j) column[j] = load(columns[j] + k);
#pragma GCC unroll 6
            for (int i = 0; i < Height; ++i) {
                const Vec row = load(rows + i * pitch + k);
#pragma GCC unroll 4
                for (int j = 0; j < 4; ++j) totals[4 * i + j] += row * column[j];
            }
        }
        sum_each<4 * Height>(totals);
        alignas(64) float sums[4 * Height + W];
#pragma GCC unroll 6
        for (int i = 0; i < 4 * Height; i += W) store(sums + i, totals[i / W]);
#pragma GCC unroll 6
        for (int i = 0; i < Height; ++i) {
            if (width == 4) std::memcpy(result + i * count + first, sums + 4 * i, 4 * sizeof(float));
            else store(result + i * count + first, load(sums + 4 * i), width);
        }
    }
}

// result[i, j] = left[i] · right[j].
inline void dot_rows(Engine engine, const AlignedRows& left, const AlignedRows& right, float* result) {
    if (prefers_gemm(engine, right))
        return multiply(engine, left.matrix(), right.matrix().transposed(),
                        {result, true, left.count, right.count, 0, right.count, 1});
    constexpr Index TALLEST = QLAYERS_REGISTERS == 32 ? 5 : 2;
    static constexpr void (*table[])(const AlignedRows&, const AlignedRows&, float*) = {
        dot_rows<1>, dot_rows<2>, dot_rows<3>, dot_rows<4>, dot_rows<5>};
    for (Index top = 0; top < left.count; top += TALLEST)
        table[std::min(TALLEST, left.count - top) - 1](left.part(top, TALLEST), right, result + top * right.count);
}

// result[i] = Σ_k shares[i, k] rows[k].
inline void combine_rows(Engine engine, const Matrix& shares, const AlignedRows& rows, const AlignedRows& result) {
    if (prefers_gemm(engine, rows)) return multiply(engine, shares, rows.matrix(), result.matrix());
    multiply_panels(shares.rows, rows.floats, shares.columns, {shares.data, shares.row_step, shares.column_step},
                    {rows.data, rows.pitch()}, {result.data, rows.pitch()}, false);
}
