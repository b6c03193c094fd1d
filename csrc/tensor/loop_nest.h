// The loop nest of an einsum: one loop for each letter, with its stride in each operand and in the result.
#pragma once

#include "simd/vec.h"

enum Party { FIRST, SECOND, RESULT };

constexpr int MOST_TERMS_IN_LANES = 256, LARGEST_TABLE = 512;

struct Loop {
    Index size = 1, steps[3] = {};
    bool summed() const { return steps[RESULT] == 0; }
};

class Loops {
  public:
    void add(const Loop& loop) { loops_[count_++] = loop; }

    int count() const { return count_; }

    Index iterations() const {
        Index total = 1;
        for (int i = 0; i < count_; ++i) total *= loops_[i].size;
        return total;
    }

    // Calls body(offsets) for the iterations [begin, end), with the last loop fastest. The last `left_out` loops are
    // not run.
    template <class Body>
    INLINE void run(Index begin, Index end, const Body& body, int left_out = 0) const {
        const int count = count_ - left_out;
        Index position[MOST], offsets[3] = {};
        if (begin >= end) return;
        for (Index i = count - 1, rest = begin; i >= 0; --i) {
            position[i] = rest ? rest % loops_[i].size : 0, rest = rest ? rest / loops_[i].size : 0;
            for (int party = 0; party < 3; ++party) offsets[party] += position[i] * loops_[i].steps[party];
        }
        for (Index done = begin; done < end; ++done) {
            body(offsets);
            for (int i = count - 1; i >= 0; --i) {
                const bool wraps = ++position[i] == loops_[i].size;
                for (int party = 0; party < 3; ++party)
                    offsets[party] += loops_[i].steps[party] * (wraps ? 1 - loops_[i].size : 1);
                if (!wraps) break;
                position[i] = 0;
            }
        }
    }

    Loop last() const { return count_ ? loops_[count_ - 1] : Loop{}; }

    // The same iterations in runs along the last loop, each as body(offsets of its start, its length).
    template <class Body>
    INLINE void run_in_rows(Index begin, Index end, const Body& body) const {
        if (begin >= end) return;
        const Loop rows = last();
        Index start = begin / rows.size * rows.size;
        const auto run_rows = [&](const Index* at) __attribute__((always_inline)) {
            const Index skipped = std::max<Index>(0, begin - start);
            Index offsets[3];
            for (int party = 0; party < 3; ++party) offsets[party] = at[party] + skipped * rows.steps[party];
            body(offsets, std::min(rows.size, end - start) - skipped);
            start += rows.size;
        };
        run(begin / rows.size, ceil_div(end, rows.size), run_rows, count_ > 0);
    }

    static constexpr int MOST = 52;  // one for each letter of either case

  private:
    Loop loops_[MOST];
    int count_ = 0;
};

struct LoopNest {
    Loops kept, summed;  // all loops except the innermost
    Loops tabled;        // if entries are only moved: the result's last loops, whose source offsets go in a table
    Loop inner;          // the loop that is vectorised
    bool conjugated[2] = {};
    Index entries[3] = {};
    bool in_lanes = false;     // the inner loop is the batch, whose small items are worth transposing into the lanes
    bool leaves_gaps = false;  // some entries of the result are not written, as when it is a diagonal
    bool empty = false;        // some axis has size zero, so the result is zero or empty

    explicit LoopNest(const Call& call) {
        const char *const equation = call.text("equation"), *const result = std::strchr(equation, '>') + 1;
        const char* const comma = std::strchr(equation, ',');
        const Index* const sizes = call.operand<Index>("sizes");
        Loop loops[Loops::MOST];
        int order[Loops::MOST], count = 0;
        bool seen[Loops::MOST] = {};
        const auto number = [](char letter) { return letter >= 'a' ? letter - 'a' : letter - 'A' + 26; };
        const auto read = [&](Party party, const char* begin, const char* end) {
            if (party != RESULT && end > begin && end[-1] == '*') conjugated[party] = true, --end;
            for (const char* letter = begin; letter < end; ++letter)
                if (!std::exchange(seen[number(*letter)], true)) order[count++] = number(*letter);
            Index step = 1;
            while (end-- > begin) {
                Loop& loop = loops[number(*end)];
                loop.size = sizes[number(*end)];
                empty |= loop.size == 0, leaves_gaps |= party == RESULT && loop.steps[RESULT];
                loop.steps[party] += step, step *= loop.size;
            }
            return step;
        };
        entries[RESULT] = read(RESULT, result, result + std::strlen(result));
        entries[FIRST] = read(FIRST, equation, comma ? comma : result - 2);
        if (comma) entries[SECOND] = read(SECOND, comma + 1, result - 2);

        int best = -1;
        for (int i = 0; i < count; ++i)
            if (best < 0 || merit(loops[order[i]]) >= merit(loops[best])) best = order[i];
        const int along = axis_of_rows(loops, order, count, comma);
        if (along >= 0) best = along;
        const auto is_float = [&](const char* name) {
            return call.dtype(name) == Dtype::float32 || call.dtype(name) == Dtype::complex64;
        };
        const bool moves_floats = along < 0 && !comma && is_float("first") && is_float("result");
        const int untabled = moves_floats ? loops_before_table(loops, order, count) : count;
        if (untabled < count) {
            for (int i = 0; i < count; ++i) (i < untabled ? kept : tabled).add(loops[order[i]]);
            return;
        }
        in_lanes = along < 0 && *result && !empty && pays_to_transpose(loops, order, count, loops[best]);
        if (in_lanes) best = order[0];
        if (best >= 0) inner = loops[best];
        for (int i = 0; i < count; ++i)
            if (order[i] != best) (loops[order[i]].summed() ? summed : kept).add(loops[order[i]]);
    }

    static bool is_contiguous(const Loop& loop) { return *std::max_element(loop.steps, loop.steps + 3) <= 1; }

  private:
    // A loop along which the kernels of `rows.h` fill enough of their vectors, or −1.
    static int axis_of_rows(const Loop* loops, const int* order, int count, bool has_second) {
        int sums = 0;
        Index across = 0;  // the length of the first operand's last axis
        for (int i = 0; i < count; ++i) {
            sums += loops[order[i]].summed();
            if (loops[order[i]].steps[FIRST] == 1) across = loops[order[i]].size;
        }
        for (int i = 0; i < count; ++i) {
            const Loop& loop = loops[order[i]];
            if (sums != loop.summed()) continue;
            if (is_contiguous(loop) && 2 * loop.size >= W) return order[i];
            const bool fills_tiles = loop.size > LARGEST_TABLE || (2 * std::min(loop.size, across) >= W);
            if (!has_second && loop.steps[RESULT] == 1 && loop.steps[FIRST] > 1 && fills_tiles) return order[i];
        }
        return -1;
    }

    // How many loops are left outside a table. That is all of them if anything is summed.
    int loops_before_table(const Loop* loops, const int* order, int count) const {
        if (empty || leaves_gaps || (count && loops[order[count - 1]].summed())) return count;
        for (Index entries = 1; count > 0 && (entries *= loops[order[count - 1]].size) <= LARGEST_TABLE;) --count;
        return count;
    }

    // Tiny matrices fill no vector, but the same entry of W of them does. The costs are in nanoseconds for each item.
    bool pays_to_transpose(const Loop* loops, const int* order, int count, const Loop& usual) const {
        const Loop& batch = loops[order[0]];
        double products = 1, terms = 1, item_entries = 0;
        for (int i = 1; i < count; ++i)
            products *= loops[order[i]].size, terms *= loops[order[i]].summed() ? loops[order[i]].size : 1;
        for (int party = 0; party < 3; ++party) {
            const Index step = batch.steps[party];
            if (step && step * batch.size != entries[party]) return false;  // the batch is not its first axis
            item_entries += step ? step : entries[party];
        }
        const bool fits = batch.size >= W && item_entries <= 8192 && terms <= MOST_TERMS_IN_LANES;
        return fits && (&usual == &batch || (4 * item_entries + 2 * products) / W < 4 * products / merit(usual));
    }

    // A loop is worth vectorising if it is long and the tensors are contiguous along it. Long steps also miss the
    // cache.
    static double merit(const Loop& loop) {
        const auto penalty = [&](Party party) { return (loop.steps[party] > 1) + 3 * (loop.steps[party] >= 256); };
        const int scattered = penalty(FIRST) + penalty(SECOND) + 2 * penalty(RESULT);
        return double(std::min<Index>(loop.size, 4 * W)) / (1 + 3 * scattered + loop.summed());
    }
};
