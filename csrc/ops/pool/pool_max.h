// `pool` followed by a maximum over positions, without storing the result of each position.
#pragma once

#include "pool/pool.h"

// A group is one window of one batch row. For each feature, `winners` holds the position of the maximum, or TIED or
// NONE.
struct MaxPooling {
    static constexpr int TIED = -2, NONE = -1;
    const Call& call;
    const Index positions = call.size("positions"), windows = call.size("windows");
    const Index groups = call.size("batch") * windows;
    const Pooling sets{call, groups * positions, nullptr};
    const Index features = sets.features;
    const bool* const over = call.operand<bool>("over");
    float *const result = call.buffer("result"), *const winners = call.buffer("winners");  // `winners` holds int32

    Index set_of(Index group, Index position) const {
        return (group / windows * positions + position) * windows + group % windows;
    }
    bool is_live(Index group, Index position) const { return over[group / windows * positions + position]; }

    struct Winner {
        int position, feature;
        float grad;
    };

    // Lists a group's winners with their gradients, which tied winners share equally. `scratch` holds 2 floats for each
    // feature.
    std::vector<Winner> winners_of(Index group, const float* upstream, float* scratch) const {
        const auto* const winner = reinterpret_cast<const std::int32_t*>(winners) + group * features;
        const float *const grad = upstream + group * features, *const peaks = result + group * features;
        std::vector<Winner> found;
        found.reserve(2 * features);
        for (int i = 0; i < features; ++i)
            if (winner[i] >= 0) found.push_back({winner[i], i, grad[i]});
        const std::size_t single = found.size();
        if (std::find(winner, winner + features, TIED) == winner + features) return found;
        float *const pooled = scratch, *const ties = scratch + features;
        fill_zero(ties, features);
        for (int position = 0; position < positions; ++position) {
            if (!is_live(group, position)) continue;
            sets.pool(set_of(group, position), 0, features, pooled);
            for (Index i = 0, n = features; n > 0; i += W, n -= W) {
                const Mask tied = Mask(load(winners + group * features + i, n)) == TIED;
                for (unsigned hits = lanes_of(tied & (load(pooled + i, n) == load(peaks + i, n))); hits;
                     hits &= hits - 1) {
                    const int feature = int(i) + __builtin_ctz(hits);
                    found.push_back({position, feature, grad[feature]}), ++ties[feature];
                }
            }
        }
        for (std::size_t i = single; i < found.size(); ++i) found[i].grad /= ties[found[i].feature];
        return found;
    }

    // Calls body(winner, token, row) for the tokens of each winner's set, with their rows of `table`. Padding gets the
    // dummy row `idle`, which is cheaper than an unpredictable branch. `rows` has room for one pointer for each token.
    template <class Row, class Body>
    INLINE void for_each_token(Index group, const Winner* first, const Winner* last, Row* table, Row* idle, Row** rows,
                               const Body& body) const {
        const Index tokens = sets.tokens, start = set_of(group, 0) * tokens, step = windows * tokens;
        Index longest = 0;
        for (Index position = 0; position < positions; ++position) {
            for (Index k = 0, t = start + position * step; is_live(group, position) && k < tokens; ++k, ++t) {
                const bool live = sets.norms[t] != 0;
                rows[position * tokens + k] = live ? table + sets.picks[t] * features : idle;
                longest = std::max(longest, live ? k + 1 : 0);
            }
        }
        for (; first != last; ++first) {
            const Winner winner = *first;
            for (Index k = 0; k < longest; ++k)
                body(winner, start + winner.position * step + k, rows[winner.position * tokens + k]);
        }
    }
};

inline void forward(const Call& call) {
    const MaxPooling all{call};
    const Index features = all.features, pitch = padded(features);
    const WorkerScratch memory(call.threads, 3 * pitch);
    parallel_ranges(
        call.threads, all.groups, all.positions * all.sets.work_per_set(), [&](Index begin, Index end, int worker) {
            float *const pooled = memory[worker], *const peaks = pooled + pitch, *const winners = peaks + pitch;
            for (Index group = begin; group < end; ++group) {
                bool first = true;
                for (Index i = 0; i < pitch; i += W)
                    store(peaks + i, Vec{}), store(winners + i, Vec(Mask{} + MaxPooling::NONE));
                for (Index position = 0; position < all.positions; ++position) {
                    const Index set = all.set_of(group, position);
                    if (!all.is_live(group, position)) {
                        fill_zero(all.sets.norms + all.sets.begin(set), all.sets.tokens);
                        continue;
                    }
                    all.sets.prepare(set), all.sets.pool(set, 0, features, pooled);
                    for (Index i = 0; i < features; i += W) {
                        const Vec value = load(pooled + i, features - i), peak = load(peaks + i);
                        const Mask wins = first ? Mask{} - 1 : (value > peak) | (value != value);
                        const Bits kept =
                            select(value == peak, Bits(Mask{} + MaxPooling::TIED), Bits(load(winners + i)));
                        store(peaks + i, select(wins, value, peak));
                        store(winners + i, Vec(select(wins, Bits(Mask{} + int(position)), kept)));
                    }
                    first = false;
                }
                copy_bytes(all.result + group * features, peaks, features * sizeof(float));
                if (all.winners) copy_bytes(all.winners + group * features, winners, features * sizeof(float));
            }
        });
}

inline void backward(const Call& call) {
    const MaxPooling all{call};
    const Pooling& sets = all.sets;
    const Index features = all.features, tokens = sets.tokens;
    const float* const upstream = call.upstream("result");
    const Scratch<float> gradients(sets.count());
    const Scratch<double> totals(sets.batch);
    const WorkerScratch scratch(call.threads, 2 * features);
    const Index slots = round_up(all.positions * tokens, 16);
    const Scratch<const float*> sources(call.threads * slots);
    const Scratch<float*> targets(call.threads * slots);
    std::vector<std::vector<MaxPooling::Winner>> winners(all.groups);
    fill_zero(gradients, sets.count());
    const Index work = 16 * tokens * (features + all.positions);
    parallel_ranges(call.threads, all.groups, work, [&](Index begin, Index end, int worker) {
        for (Index group = begin; group < end; ++group) {
            for (Index position = 0; position < all.positions; ++position)
                if (const Index set = all.set_of(group, position); all.is_live(group, position))
                    totals[set] = sets.prepare(set);
            const auto& own = winners[group] = all.winners_of(group, upstream, scratch[worker]);
            if (!sets.wants_dots()) continue;
            fill_zero(scratch[worker], features);
            all.for_each_token<const float>(
                group, own.data(), own.data() + own.size(), sets.values, scratch[worker], sources + worker * slots,
                [&](auto winner, Index t, const float* row) { gradients[t] += winner.grad * row[winner.feature]; });
            for (Index position = 0; position < all.positions; ++position) {
                const Index set = all.set_of(group, position);
                if (all.is_live(group, position))
                    sets.weigh_backward(set, sets.coefficients + set * tokens, totals[set], gradients + set * tokens);
                else if (sets.weights_gradient) fill_zero(sets.weights_gradient + set * tokens, tokens);
            }
        }
    });
    sets.sum_into_sizes(gradients);
    if (!sets.values_gradient) return;
    // Each thread has its own columns, so the order of every sum is fixed.
    const Index vectors = ceil_div(features, W);
    const Index strips =
        std::min<Index>(vectors, threads_for(call.threads, double(work) * all.groups + sets.rows * features));
    parallel(call.threads, strips, [&](Index strip, int worker) {
        const Index first = strip * vectors / strips * W, last = std::min((strip + 1) * vectors / strips * W, features);
        for (Index row = 0; row < sets.rows; ++row)
            fill_zero(sets.values_gradient + row * features + first, last - first);
        fill_zero(scratch[worker], features);
        std::vector<MaxPooling::Winner> own;
        for (Index group = 0; group < all.groups; ++group) {
            own.resize(winners[group].size());
            MaxPooling::Winner* end = own.data();
            for (const auto winner : winners[group])
                *end = winner, end += winner.feature >= first && winner.feature < last;
            all.for_each_token<float>(
                group, own.data(), end, sets.values_gradient, scratch[worker], targets + worker * slots,
                [&](auto winner, Index t, float* row) { row[winner.feature] += sets.coefficients[t] * winner.grad; });
        }
    });
}
