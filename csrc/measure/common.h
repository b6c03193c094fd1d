// What every measurement has: its vectors, and probabilities that rounding must not leave outside [0, 1].

// `confined` of qlayers/ops/formulas.py. trace(row) is asked only of a row that has a negative value. A true state
// needs none, and any of its values is moved.
template <class Trace>
void confine(const Pass& pass, const float* values, Index width, float* result, bool true_states, const Trace& trace) {
    const float rounding = float(pass.call.number("rounding")), ceiling = true_states ? INFINITY : 1 + 4 * rounding;
    parallel_ranges(pass.threads, pass.batch, width, [&](Index begin, Index end, int) {
        for (Index row = begin; row < end; ++row) {
            float floor = -INFINITY;
            bool known = true_states;
            for (Index i = row * width, left = width; left > 0; i += W, left -= W) {
                const Vec p = load(values + i, left);
                if (values == result && !any_above(absolute(p - 0.5f), 0.49999f)) continue;
                if (!known && any_above(-p, 0)) floor = -rounding * std::max(float(trace(row)), 0.f), known = true;
                const Bits below_one = select((p > 1) & (p <= ceiling), Bits(splat(1)), Bits(p));
                store(result + i, Vec(select((p < 0) & (p >= floor), Bits{}, below_one)), left);
            }
        }
    });
}

struct Measurement : Pass {
    const Index dim, operators = call.size("operators");
    const Scratch<float> norms{operators};
    const Kets vectors = {call.operand("vectors"), norms, dim, call.dtype("vectors") == Dtype::float32};
    const Index parts = vectors.real ? 1 : 2;  // of the vectors' entries; real vectors meet only real states
    float *result = call.buffer("result"), *const vectors_gradient = call.gradient("vectors");
    const float* upstream = call.upstream("result");

    Measurement(const Call& call, Index dim) : Pass(call), dim(dim) { vectors.find_norms(threads, operators); }
    explicit Measurement(const Call& call) : Measurement(call, call.size("dim")) {}

    void confine_true_states() const {
        confine(*this, result, operators, result, true, [](Index) { return 1; });
    }

    void confine_for(const Mixture& mixture) const {
        confine(*this, result, operators, result, mixture.sums_to_one,
                [&](Index state) { return mixture.trace(state); });
    }

    void confine_for(const float* matrices) const {
        confine(*this, result, operators, result, false, [&](Index state) {
            double total = 0;
            for (Index i = 0; i < dim; ++i) total += matrices[2 * ((state * dim + i) * dim + i)];
            return total;
        });
    }
};
