// Pooling: each set's result is a weighted sum of the rows that its tokens pick.
//
// The backward pass is the same kind of sum, over the tokens sorted by row, so its order does not depend on the
// threads.
#pragma once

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

// The tokens that are not padding, grouped by the row that they pick with a stable counting sort.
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

    // For a row that no token picks, returns how many such rows to clear from it on, or zero if an earlier row's run
    // covers it. One long memset is several times faster than many short ones.
    Index gap_from(Index row) const {
        if (row % LONGEST_GAP && (*this)[row - 1].empty()) return 0;
        const Index *const first = starts_ + row, *const last =
                                                      starts_ + std::min(rows_, round_up(row + 1, LONGEST_GAP));
        return std::upper_bound(first, last + 1, *first) - first - 1;
    }

  private:
    static constexpr Index LONGEST_GAP = 512;
    const Index rows_;
    Scratch<Index> starts_, tokens_;
};

// Here `batch` is the number of sets. A token's entry of `norms` is the size of its row, or zero if it picks none.
struct Pooling : Weighted {
    const Index rows = call.size("rows"), features = call.size("features");
    const float *const values = call.operand("values"), *const sizes = call.operand("sizes");
    const Index* const picks = call.operand<Index>("picks");
    float *const values_gradient = call.gradient("values"), *const sizes_gradient = call.gradient("sizes");
    const bool bounded = call.size("bounded");
    Scratch<float> coefficients, own_norms;

    Pooling(const Call& call, Index sets, const Index* starts) : Weighted(call) {
        cut(sets, starts);
        for (Index t = 0; t < count(); ++t)
            if (picks[t] >= rows) throw IdOutOfRange{picks[t], rows};
        coefficients.reserve(count());
        if (!norms) norms = own_norms.reserve(count());
    }

    Index work_per_set() const { return (features / 2 + 32) * (1 + count() / std::max<Index>(1, batch)); }
    const float* row_of(Index token) const { return values + picks[token] * features; }

    // Fills the norms and the coefficients of a set's tokens, and returns the total by which their weights were
    // divided.
    double prepare(Index set) const {
        for (Index t = begin(set); !call.backward && t < begin(set + 1); ++t)
            norms[t] = picks[t] < 0 ? 0 : sizes ? sizes[picks[t]] : 1;
        return weigh(set, coefficients + begin(set));
    }

    // Pools the features [first, first + n) of a set.
    void pool(Index set, Index first, Index n, float* target) const {
        WeightedSum sum(target, n);
        for (Index t = begin(set); t < begin(set + 1); ++t)
            if (norms[t] != 0) sum.add(row_of(t) + first, coefficients[t]);
        sum.finish();
        for (Index i = 0; bounded && i < n; i += W) {
            const Vec p = load(target + i, n - i);
            store(target + i, Vec(select(p > 1, Bits(splat(1)), Bits(p))), n - i);
        }
    }

    bool wants_dots() const { return weights_gradient || (sizes_gradient && by_norm); }

    // `gradients` holds those of the tokens' norms, as `weigh_backward` leaves them.
    void sum_into_sizes(const float* gradients) const {
        if (!sizes_gradient) return;
        fill_zero(sizes_gradient, rows);
        for (Index t = 0; by_norm && t < count(); ++t)
            if (norms[t] != 0) sizes_gradient[picks[t]] += gradients[t];
    }

    void forward() const {
        float* const result = call.buffer("result");
        parallel_ranges(threads, batch, work_per_set(), [&](Index first, Index last, int) {
            for (Index set = first; set < last; ++set) prepare(set), pool(set, 0, features, result + set * features);
        });
    }

    void backward() const {
        const float* const upstream = call.upstream("result");
        const Scratch<float> gradients(count());
        const Scratch<const float*> grads(count());
        if (weights_gradient && !batch) fill_zero(weights_gradient, offsets ? tokens : 0);
        parallel_ranges(threads, batch, work_per_set(), [&](Index first, Index last, int) {
            for (Index set = first; set < last; ++set) {
                const double total = prepare(set);
                for (Index t = begin(set); t < begin(set + 1); ++t) grads[t] = upstream + set * features;
                if (!wants_dots()) continue;
                for (Index t = begin(set); t < begin(set + 1); ++t)
                    gradients[t] = norms[t] == 0 ? 0 : scaled_dot(row_of(t), 1, grads[t], features);
                weigh_backward(set, coefficients + begin(set), total, gradients + begin(set));
            }
        });
        sum_into_sizes(gradients);
        if (!values_gradient) return;
        const Segments segments(picks, count(), rows, [&](Index t) { return norms[t] != 0; });
        const Index work = features * (1 + count() / std::max<Index>(1, rows));
        parallel_ranges(threads, rows, work, [&](Index first, Index last, int) {
            for (Index row = first; row < last; ++row) {
                WeightedSum sum(values_gradient + row * features, features);
                for (const Index t : segments[row]) sum.add(grads[t], coefficients[t]);
                sum.finish();
            }
        });
    }
};
