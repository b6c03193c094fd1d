// Sums of many rows of floats.
#pragma once

#include "simd/vec.h"

// A sum that the caller adds rows to. It sums them in groups, which keeps the rounding error of a long sum small.
class RowSum {
  public:
    RowSum(float* memory, Index floats) : group(memory), total_(memory + floats), floats_(floats) {
        fill_zero(group, floats);
    }

    // Call this after adding each row to `group`.
    void added() {
        if (++rows_ % GROUP) return;
        for (Index i = 0; i < floats_; i += W)
            store(total_ + i, load(group + i) + (rows_ > GROUP ? load(total_ + i) : Vec{}));
        fill_zero(group, floats_);
    }

    const float* finish() {
        for (Index i = 0; rows_ >= GROUP && i < floats_; i += W) add_to(group + i, load(total_ + i));
        return group;
    }

    float* const group;

  private:
    static constexpr Index GROUP = 256;
    float* const total_;
    Index floats_, rows_ = 0;
};

// Computes Σ c row. It adds a group of rows at a time in registers, which also keeps the rounding error small.
class WeightedSum {
  public:
    WeightedSum(float* target, Index floats) : target_(target), floats_(floats) {}

    void add(const float* row, float coefficient) {
        if (count_ == GROUP) flush();
        rows_[count_] = row, coefficients_[count_++] = coefficient;
    }

    float* finish() { return flush(), target_; }

  private:
    static constexpr int GROUP = 128;

    template <int Vectors>
    INLINE void add_columns(Index first, Index last_count) {
        Vec sums[Vectors] = {};
        for (int k = 0; k < count_; ++k) {
            const float* const row = rows_[k] + first;
#pragma GCC unroll 4
            for (int v = 0; v < Vectors; ++v)
                sums[v] += coefficients_[k] * load(row + v * W, Vectors > 1 ? W : last_count);
        }
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
            float* const target = target_ + first + v * W;
            const Index count = Vectors > 1 ? W : last_count;
            store(target, started_ ? sums[v] + load(target, count) : sums[v], count);
        }
    }

    void flush() {
        Index i = 0;
        for (; i + 4 * W <= floats_; i += 4 * W) add_columns<4>(i, W);
        for (; i < floats_; i += W) add_columns<1>(i, floats_ - i);
        count_ = 0, started_ = true;
    }

    float* const target_;
    const Index floats_;
    const float* rows_[GROUP];
    float coefficients_[GROUP];
    int count_ = 0;
    bool started_ = false;
};
