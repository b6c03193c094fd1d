// qlayers/ops/observe.py gives the reasons for the precision, the margin and the floor.

#include "simd/vec_double.h"
#include "sequence/scan_step.h"

struct Reach {
    double trace, of_operators;  // the second is the sum of all |K_kij|²
};

// The diagonal Σ_kj |K_kij|² |ρ_jj| that a step would give if nothing cancelled.
inline Reach reach_of(const Scan& scan, const double* operators, const double* state, double* diagonal) {
    const Index dim = scan.dim;
    Vec trace = {}, all = {};
    for (Index left = 0; left < dim; left += W) {
        Vec rows = {};
        for (Index k = 0; k < scan.count; ++k) {
            const double* column = operators + k * Stepper::panel_floats(dim) + 2 * left * dim;
            for (Index j = 0; j < dim; ++j, column += 2 * W) {
                const Vec re = load(column), im = load(column + W), squares = re * re + im * im;
                rows += squares * std::abs(state[j * (dim + 1)]), all += squares;
            }
        }
        store(diagonal + left, rows), trace += rows;
    }
    return {sum(trace), sum(all)};
}

inline void forward(const Call& call) {
    const Scan scan(call, call.size("symbols"), call.operand<Index>("outcomes"));
    const Index dim = scan.dim, area = scan.area;
    const double margin = 2 * DBL_EPSILON * (dim + scan.count), rounding = FLT_EPSILON;
    float *const result = call.buffer("result"), *const last = call.buffer("last");
    double *const states = call.buffer<double>("states"), *const inverses = call.buffer<double>("inverses");
    scan.for_each_sequence([&](Index sequence, Index, const Stepper& stepper, double* state) {
        const auto put = [=](Index at, Vec value, Index valid) { store(state + at, value, valid); };
        double* const diagonal = state + padded(area);
        fill_zero(state, padded(area));
        scan.copy(scan.start + sequence * area, state);
        for (Index token = sequence * scan.tokens; token < (sequence + 1) * scan.tokens; ++token) {
            double inverse = 1, logarithm = 0;
            if (scan.counts(token)) {
                const Reach reach = reach_of(scan, scan.operators(token), state, diagonal);
                stepper.step(state, scan.operators(token), put);
                double trace = 0;
                for (Index i = 0; i < dim; ++i) {
                    double& entry = state[i * (dim + 1)];
                    entry += margin * (entry + diagonal[i]), trace += entry;
                }
                const double floor = std::min(64 * rounding * rounding * reach.of_operators, rounding * reach.trace);
                const bool impossible = trace < floor + 8 * margin * reach.trace + FLT_MIN;
                inverse = impossible ? 0 : 1 / trace;
                logarithm = impossible ? -INFINITY : std::log(trace);
                for (Index i = 0; i < area; i += W) store(state + i, load(state + i) * inverse);
            }
            result[token] = float(logarithm);
            if (states) inverses[token] = inverse, scan.copy(state, states + token * area);
        }
        std::copy_n(state, area, last + sequence * area);
    });
}

inline void backward(const Call& call) {
    Scan scan(call, call.size("symbols"), call.operand<Index>("outcomes"));
    const Index dim = scan.dim, area = scan.area;
    const double *const states = call.buffer<double>("states"), *const inverses = call.buffer<double>("inverses");
    const float *const upstream = call.upstream("result"), *const last_upstream = call.upstream("last");
    double* const start_gradient = call.gradient<double>("start");
    scan.for_each_sequence([&](Index sequence, Index part, const Stepper& stepper, double* pull) {
        const Index first = sequence * scan.tokens;
        fill_zero(pull, padded(area));
        std::copy_n(last_upstream + sequence * area, area, pull);
        for (Index token = first + scan.tokens - 1; token >= first; --token) {
            if (!scan.counts(token)) continue;
            const double *const after = states + token * area, inverse = inverses[token];
            if (inverse == 0) {  // what reaches an impossible outcome may well be NaN
                fill_zero(pull, area);
                continue;
            }
            Vec along = {};
            for (Index i = 0; i < area; i += W) {
                const Vec entries = load(pull + i, area - i);
                along += entries * load(after + i, area - i), store(pull + i, entries * inverse);
            }
            const double of_trace = (upstream[token] - sum(along)) * inverse;
            for (Index i = 0; i < area; i += dim + 1) pull[i] += of_trace;
            scan.step_back(token, part, stepper, token == first ? scan.start + sequence * area : after - area, pull);
        }
        if (start_gradient) scan.copy(pull, start_gradient + sequence * area);
    });
    scan.write_kraus_gradient();
}
