// Groups tokens by the row that they pick, so that a gradient can be summed row by row without atomics.
#pragma once

#include "simd/vec.h"

// The tokens that are not padding, sorted by row with a stable counting sort.
class Segments {
  public:
    template <class IsLive>
    Segments(const Index* ids, Index count, Index rows, const IsLive& is_live)
        : rows_(rows), starts_(rows + 2), tokens_(count) {
        std::fill_n(&starts_[0], rows + 2, 0);
        for (Index t = 0; t < count; ++t)
            if (is_live(t)) ++starts_[ids[t] + 2];
        for (Index row = 0; row < rows; ++row) starts_[row + 2] += starts_[row + 1];
        for (Index t = 0; t < count; ++t)
            if (is_live(t)) tokens_[starts_[ids[t] + 1]++] = t;
    }

    struct Range {
        const Index *first, *last;
        const Index* begin() const { return first; }
        const Index* end() const { return last; }
        bool empty() const { return first == last; }
    };
    Range operator[](Index row) const { return {tokens_ + starts_[row], tokens_ + starts_[row + 1]}; }
    Index count() const { return starts_[rows_]; }

    // For a row that no token picks, returns how many such rows to clear from it on, or zero if an earlier row's run
    // covers it. One long memset is several times faster than many short ones.
    Index gap_from(Index row) const {
        if (row % LONGEST_GAP && (*this)[row - 1].empty()) return 0;
        const Index* const first = starts_ + row;
        const Index* const last = starts_ + std::min(rows_, round_up(row + 1, LONGEST_GAP));
        return std::upper_bound(first, last + 1, *first) - first - 1;
    }

  private:
    static constexpr Index LONGEST_GAP = 512;
    const Index rows_;
    Scratch<Index> starts_, tokens_;
};
