// Gradients of tables. The tokens of each row are summed in their own order, and the row's sines and cosines are
// taken once, however often it occurs.

// The tokens that count, sorted by id.
class Segments {
  public:
    explicit Segments(const Call& call) : starts_(call.rows + 2), tokens_(call.batch * call.tokens) {
        const Index count = call.batch * call.tokens;
        const auto counts = [&](Index t) { return call.norms ? call.norms[t] != 0 : !call.in.mask || call.in.mask[t]; };
        std::fill_n(&starts_[0], call.rows + 2, 0);
        for (Index t = 0; t < count; ++t)
            if (counts(t)) ++starts_[call.in.ids[t] + 2];
        for (Index row = 0; row < call.rows; ++row) starts_[row + 2] += starts_[row + 1];
        for (Index t = 0; t < count; ++t)
            if (counts(t)) tokens_[starts_[call.in.ids[t] + 1]++] = t;
    }

    struct Range {
        const Index *first, *last;
        const Index* begin() const { return first; }
        const Index* end() const { return last; }
        bool empty() const { return first == last; }
    };
    Range operator[](Index row) const { return {tokens_ + starts_[row], tokens_ + starts_[row + 1]}; }

  private:
    Scratch<Index> starts_, tokens_;
};

// Token t pulls on its ket with coefficients[t] times row t / L of `pulls`. Null coefficients mean plain `polar`.
inline void sum_into_tables(const Call& call, const Segments& segments, const float* pulls, const float* coefficients,
                            const float* norm_gradients) {
    const Index floats = 2 * call.dim, pitch = padded(floats);
    const Index work = floats * (1 + call.batch * call.tokens / std::max<Index>(1, call.rows));
    for_each_with_source(call, call.rows, work, 2 * pitch, [&](Index row, const Source& source, float* spare) {
        if (segments[row].empty()) return source.clear_gradient(row);
        RowSum rows(spare, pitch);
        double norm_gradient = 0;
        for (const Index token : segments[row]) {
            const float *const pull = pulls + token / call.tokens * floats,
                               weight = coefficients ? coefficients[token] : 1;
            for (Index i = 0; i < floats; i += W) add_to(rows.group + i, weight * load(pull + i, floats - i));
            rows.added();
            if (norm_gradients) norm_gradient += norm_gradients[token];
        }
        const float* const norm = coefficients ? call.norms + *segments[row].begin() : nullptr;
        source.pull_back(row, rows.finish(), 1, norm, float(norm_gradient));
    });
}

inline void embedding_backward(const Call& call) {
    sum_into_tables(call, Segments(call), call.upstream, nullptr, nullptr);
}

inline void bag_backward(const Call& call) {
    const Index tokens = call.tokens, count = call.batch * tokens, floats = 2 * call.dim;
    const Segments segments(call);
    const Scratch<float> pulls(call.batch * floats), coefficients(count), gradients(count);
    const Scratch<double> totals(call.batch);
    parallel_ranges(call.threads, call.batch, floats + tokens, [&](Index begin, Index end, int) {
        for (Index state = begin; state < end; ++state) {
            pull_through_unit(call, state, pulls + state * floats);
            totals[state] = weigh(call, state, coefficients + state * tokens);
        }
    });
    const bool by_norm = call.weighting == Weighting::norm;
    if (by_norm || call.gradient.weights) {
        fill_zero(gradients, count);
        const Index work = floats * count / std::max<Index>(1, call.rows);
        for_each_with_source(call, call.rows, work, 2 * padded(call.dim),
                             [&](Index row, const Source& source, float* unit) {
                                 if (segments[row].empty()) return;
                                 store_unit(source.read(row), call.norms[*segments[row].begin()], unit);
                                 for (const Index t : segments[row])
                                     gradients[t] = scaled_dot(unit, 1, pulls + t / tokens * floats, floats);
                             });
        for (Index state = 0; state < call.batch; ++state)
            unweigh(call, state, coefficients + state * tokens, totals[state], gradients + state * tokens);
    }
    if (call.gradient.state || call.gradient.second)
        sum_into_tables(call, segments, pulls, coefficients, by_norm ? &gradients[0] : nullptr);
}
