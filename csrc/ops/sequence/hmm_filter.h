// The forward algorithm of a hidden quantum Markov model: the log-probability of each outcome given those before it.
//
// qlayers/ops/sequence/hmm_filter.py gives the reasons for the precision, the margin and the least probability.
#pragma once

#include "sequence/scan.h"
#include "sequence/scan_step.h"
#include "sequence/symbols.h"

// For each symbol that occurs, the matrix Σ_k |K_kij|² by columns, and the sum of its entries.
struct Squares {
    const Index dim, pitch;
    const Scratch<double> columns, sums;

    template <bool kComplex>
    explicit Squares(const Scan<double, kComplex>& scan)
        : dim(scan.dim), pitch(round_up(dim, WD)), columns(scan.used.size() * dim * pitch), sums(scan.used.size()) {
        using Step = Stepper<double, kComplex>;
        parallel_ranges(scan.threads, scan.used.size(), scan.size, [&](Index begin, Index end, int) {
            for (Index slot = begin; slot < end; ++slot) {
                Doubles all = {};
                for (Index j = 0; j < dim; ++j) {
                    for (Index i = 0; i < dim; i += WD) {
                        const double* entries = scan.operators(slot) + Step::place(dim, j, i);
                        Doubles total = {};
                        for (Index k = 0; k < scan.count; ++k, entries += Step::panel_size(dim)) {
                            total += load(entries) * load(entries);
                            if constexpr (kComplex) total += load(entries + WD) * load(entries + WD);
                        }
                        store(columns + (slot * dim + j) * pitch + i, total), all += total;
                    }
                }
                sums[slot] = sum(all);
            }
        });
    }

    // Fills in the diagonal Σ_kj |K_kij|² |ρ_jj| that a step would give if no terms cancelled, and returns its sum.
    double reach(Index slot, const double* state, double* diagonal) const {
        Doubles trace = {};
        for (Index i = 0; i < dim; i += WD) {
            Doubles rows = {};
            for (Index j = 0; j < dim; ++j)
                rows += load(columns + (slot * dim + j) * pitch + i) * std::abs(state[j * (dim + 1)]);
            store(diagonal + i, rows), trace += rows;
        }
        return sum(trace);
    }
};

template <bool kComplex>
void filter_forward(const Call& call) {
    const Scan<double, kComplex> scan(call, call.size("symbols"), call.operand<Index>("outcomes"));
    const Squares squares(scan);
    const Index dim = scan.dim, area = scan.area;
    const double margin = margin_of(dim, scan.count);
    float* const result = call.buffer("result");
    double *const states = call.buffer<double>("states"), *const inverses = call.buffer<double>("inverses");
    double* const last = call.buffer<double>("last");
    scan.for_each_sequence([&](Index sequence, Index, const auto& stepper, const double* start, double* state) {
        double* const diagonal = state + round_up(area, WD);
        scan.copy(start, state);
        for (Index token = sequence * scan.tokens; token < (sequence + 1) * scan.tokens; ++token) {
            double inverse = 1, logarithm = 0;
            if (scan.is_live(token)) {
                const Index slot = scan.slot(token);
                const double reach = squares.reach(slot, state, diagonal);
                stepper.step(state, scan.operators(slot), state);
                double trace = 0;
                for (Index i = 0; i < dim; ++i) {
                    double& entry = state[i * (dim + 1)];
                    entry += margin * (entry + diagonal[i]), trace += entry;
                }
                const bool impossible = trace < least_probability(reach, squares.sums[slot], margin);
                inverse = impossible ? 0 : 1 / trace;
                logarithm = impossible ? -INFINITY : std::log(trace);
                for (Index i = 0; i < area; i += WD) store(state + i, load(state + i) * inverse);
            }
            result[token] = float(logarithm);
            if (states) inverses[token] = inverse, scan.copy(state, states + token * area);
        }
        scan.copy(state, last + sequence * area);
    });
}

template <bool kComplex>
void filter_backward(const Call& call) {
    Scan<double, kComplex> scan(call, call.size("symbols"), call.operand<Index>("outcomes"));
    const Index dim = scan.dim, area = scan.area;
    const double *const states = call.buffer<double>("states"), *const inverses = call.buffer<double>("inverses");
    const float* const upstream = call.upstream("result");
    const double* const last_upstream = call.upstream<double>("last");
    double* const start_gradient = call.gradient<double>("start");
    scan.for_each_sequence([&](Index sequence, Index part, const auto& stepper, const double* start, double* grad) {
        const Index first = sequence * scan.tokens;
        stepper.add(nullptr, last_upstream + sequence * area, grad);
        for (Index token = first + scan.tokens - 1; token >= first; --token) {
            if (!scan.is_live(token)) continue;
            const double *const after = states + token * area, inverse = inverses[token];
            if (inverse == 0) {  // the gradient at an impossible outcome may be NaN
                fill_zero(grad, area);
                continue;
            }
            Doubles along = {};
            for (Index i = 0; i < area; i += WD) {
                const Doubles entries = load(grad + i, area - i);
                along += entries * load(after + i, area - i), store(grad + i, entries * inverse);
            }
            const double of_trace = (upstream[token] - sum(along)) * inverse;
            for (Index i = 0; i < area; i += dim + 1) grad[i] += of_trace;
            scan.step_back(token, part, stepper, token == first ? start : after - area, grad);
        }
        if (start_gradient) scan.copy(grad, start_gradient + sequence * area);
    });
    scan.write_kraus_gradient();
}

inline void forward(const Call& call) {
    (call.is_complex("kraus") ? filter_forward<true> : filter_forward<false>)(call);
}
inline void backward(const Call& call) {
    (call.is_complex("kraus") ? filter_backward<true> : filter_backward<false>)(call);
}
