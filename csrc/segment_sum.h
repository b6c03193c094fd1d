// Gradients of tables. The tokens of each row are summed in their own order, and the row's sines and cosines are
// taken once, however often it occurs.

// The tokens that count, sorted by id. Where there are norms, zero stands for those that do not.
class Segments {
  public:
    Segments(const TableRows& all, const float* norms) : starts_(all.rows + 2), tokens_(all.count) {
        const Index count = all.count;
        const auto counts = [&](Index t) { return norms ? norms[t] != 0 : all.counts(t); };
        std::fill_n(&starts_[0], all.rows + 2, 0);
        for (Index t = 0; t < count; ++t)
            if (counts(t)) ++starts_[all.ids[t] + 2];
        for (Index row = 0; row < all.rows; ++row) starts_[row + 2] += starts_[row + 1];
        for (Index t = 0; t < count; ++t)
            if (counts(t)) tokens_[starts_[all.ids[t] + 1]++] = t;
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
inline void sum_into_tables(const TableRows& all, const Segments& segments, const float* pulls, const float* norms,
                            const float* coefficients, const float* norm_gradients) {
    const Index tokens = all.count / std::max<Index>(1, all.batch), floats = 2 * all.dim, pitch = padded(floats);
    const Index work = floats * (1 + all.count / std::max<Index>(1, all.rows));
    for_each_with_source(all, all.rows, work, 2 * pitch, [&](Index row, const Source& source, float* spare) {
        if (segments[row].empty()) return source.clear_gradient(row);
        RowSum rows(spare, pitch);
        double norm_gradient = 0;
        for (const Index token : segments[row]) {
            const float *const pull = pulls + token / tokens * floats, weight = coefficients ? coefficients[token] : 1;
            for (Index i = 0; i < floats; i += W) add_to(rows.group + i, weight * load(pull + i, floats - i));
            rows.added();
            if (norm_gradients) norm_gradient += norm_gradients[token];
        }
        const float* const norm = coefficients ? norms + *segments[row].begin() : nullptr;
        source.pull_back(row, rows.finish(), 1, norm, float(norm_gradient));
    });
}
