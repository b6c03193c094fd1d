// A group is one window of one batch row. `winners` holds the position of each of its maxima, or TIED or NONE.
struct Maximum {
    static constexpr int TIED = -2, NONE = -1;
    const Call& call;
    const Index positions = call.size("positions"), windows = call.size("windows");
    const Index groups = call.size("batch") * windows;
    const Pooling sets{call, groups * positions, nullptr};
    const Index features = sets.features;
    const bool* const over = call.operand<bool>("over");
    float *const result = call.buffer("result"), *const winners = call.buffer("winners");  // the latter holds int32

    Index set_of(Index group, Index position) const {
        return (group / windows * positions + position) * windows + group % windows;
    }
    bool counts(Index group, Index position) const { return over[group / windows * positions + position]; }

    // Calls body(set, feature, gradient) for each winner among the W features from `first` on. Ties share.
    template <class Body>
    void for_each_winner(Index group, Index first, const float* upstream, const Body& body) const {
        const Index n = std::min<Index>(W, features - first), at = group * features + first;
        const Mask winner = Mask(load(winners + at, n));
        const Vec pull = load(upstream + at, n);
        bool tied = false;
        for (Index i = 0; i < n; ++i) {
            if (winner[i] >= 0) body(set_of(group, winner[i]), first + i, pull[i]);
            tied |= winner[i] == TIED;
        }
        if (!tied) return;
        const Vec peak = load(result + at, n);
        const auto for_each_tie = [&](const auto& visit) {
            for (Index position = 0; position < positions; ++position) {
                if (!counts(group, position)) continue;
                alignas(64) float pooled[W];
                sets.pool(set_of(group, position), first, n, pooled);
                const Vec hits = Vec(Bits((load(pooled, n) == peak) & (winner == TIED)) & Bits(splat(1)));
                if (any_above(hits, 0)) visit(position, hits);
            }
        };
        Vec ties = {};
        for_each_tie([&](Index, Vec hits) { ties += hits; });
        for_each_tie([&](Index position, Vec hits) {
            for (Index i = 0; i < n; ++i)
                if (hits[i] != 0) body(set_of(group, position), first + i, pull[i] / ties[i]);
        });
    }
};

inline void forward(const Call& call) {
    const Maximum all{call};
    const Index features = all.features, pitch = padded(features);
    const WorkerScratch scratch(call.threads, 3 * pitch);
    parallel_ranges(
        call.threads, all.groups, all.positions * all.sets.work_of_a_set(), [&](Index begin, Index end, int worker) {
            float *const pooled = scratch[worker], *const peaks = pooled + pitch, *const winners = peaks + pitch;
            for (Index group = begin; group < end; ++group) {
                bool first = true;
                for (Index i = 0; i < pitch; i += W)
                    store(peaks + i, Vec{}), store(winners + i, Vec(Mask{} + Maximum::NONE));
                for (Index position = 0; position < all.positions; ++position) {
                    const Index set = all.set_of(group, position);
                    if (!all.counts(group, position)) {
                        fill_zero(all.sets.norms + all.sets.begin(set), all.sets.tokens);
                        continue;
                    }
                    all.sets.prepare(set), all.sets.pool(set, 0, features, pooled);
                    for (Index i = 0; i < features; i += W) {
                        const Vec value = load(pooled + i, features - i), peak = load(peaks + i);
                        const Mask wins = first ? Mask{} - 1 : (value > peak) | (value != value);
                        const Bits kept = select(value == peak, Bits(Mask{} + Maximum::TIED), Bits(load(winners + i)));
                        store(peaks + i, Vec(select(wins, Bits(value), Bits(peak))));
                        store(winners + i, Vec(select(wins, Bits(Mask{} + int(position)), kept)));
                    }
                    first = false;
                }
                std::memcpy(all.result + group * features, peaks, features * sizeof(float));
                if (all.winners) std::memcpy(all.winners + group * features, winners, features * sizeof(float));
            }
        });
}

inline void backward(const Call& call) {
    const Maximum all{call};
    const Pooling& sets = all.sets;
    const Index features = all.features, tokens = sets.tokens;
    const float* const upstream = call.upstream("result");
    const Scratch<float> gradients(sets.count());
    const Scratch<double> totals(sets.batch);
    fill_zero(gradients, sets.count());
    parallel_ranges(
        call.threads, all.groups, 16 * tokens * (features + all.positions), [&](Index begin, Index end, int) {
            for (Index group = begin; group < end; ++group) {
                for (Index position = 0; position < all.positions; ++position)
                    totals[all.set_of(group, position)] = sets.prepare(all.set_of(group, position));
                if (!sets.wants_dots()) continue;
                for (Index first = 0; first < features; first += W) {
                    all.for_each_winner(group, first, upstream, [&](Index set, Index feature, float pull) {
                        for (Index t = set * tokens; t < (set + 1) * tokens; ++t)
                            if (sets.norms[t] != 0) gradients[t] += pull * sets.row_of(t)[feature];
                    });
                }
                for (Index position = 0; position < all.positions; ++position) {
                    const Index set = all.set_of(group, position);
                    sets.unweigh(set, sets.coefficients + set * tokens, totals[set], gradients + set * tokens);
                }
            }
        });
    sets.sum_into_sizes(gradients);
    if (!sets.values_gradient) return;
    // Each thread has columns of its own, so that the order of every sum is fixed.
    parallel_ranges(
        call.threads, ceil_div(features, W), W * (sets.rows + 8 * all.groups * tokens),
        [&](Index begin, Index end, int) {
            for (Index row = 0; row < sets.rows; ++row)
                fill_zero(sets.values_gradient + row * features + begin * W, std::min(end * W, features) - begin * W);
            for (Index group = 0; group < all.groups; ++group) {
                for (Index first = begin * W; first < end * W; first += W) {
                    all.for_each_winner(group, first, upstream, [&](Index set, Index feature, float pull) {
                        for (Index t = set * tokens; t < (set + 1) * tokens; ++t)
                            if (sets.norms[t] != 0)
                                sets.values_gradient[sets.picks[t] * features + feature] += sets.coefficients[t] * pull;
                    });
                }
            }
        });
}
