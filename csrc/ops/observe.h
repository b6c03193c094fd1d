#include "../steps.h"

inline void forward(const Call& call) {
    const Scan scan(call, call.size("symbols"), call.operand<Index>("outcomes"));
    const Index dim = scan.dim, area = scan.area;
    float *const result = call.buffer("result"), *const last = call.buffer("last");
    float *const states = call.buffer("states"), *const inverses = call.buffer("inverses");
    scan.for_each_sequence([&](Index sequence, Index, const Stepper& stepper, float* state) {
        const auto put = [=](Index at, Vec value, Index valid) { store(state + at, value, valid); };
        fill_zero(state, padded(area));
        scan.copy(scan.start + sequence * area, state);
        for (Index token = sequence * scan.tokens; token < (sequence + 1) * scan.tokens; ++token) {
            float inverse = 1, logarithm = 0;
            if (scan.counts(token)) {
                stepper.step(state, scan.operators(token), put);
                double trace = 0;
                for (Index i = 0; i < area; i += dim + 1) trace += state[i];
                inverse = trace < FLT_MIN ? 0 : float(1 / trace);
                logarithm = trace < FLT_MIN ? -INFINITY : float(std::log(trace));
                for (Index i = 0; i < area; i += W) store(state + i, load(state + i) * inverse);
            }
            result[token] = logarithm;
            if (states) inverses[token] = inverse, scan.copy(state, states + token * area);
        }
        scan.copy(state, last + sequence * area);
    });
}

inline void backward(const Call& call) {
    Scan scan(call, call.size("symbols"), call.operand<Index>("outcomes"));
    const Index dim = scan.dim, area = scan.area;
    const float *const states = call.buffer("states"), *const inverses = call.buffer("inverses");
    const float *const upstream = call.upstream("result"), *const last_upstream = call.upstream("last");
    float* const start_gradient = call.gradient("start");
    scan.for_each_sequence([&](Index sequence, Index part, const Stepper& stepper, float* pull) {
        const Index first = sequence * scan.tokens;
        fill_zero(pull, padded(area));
        scan.copy(last_upstream + sequence * area, pull);
        for (Index token = first + scan.tokens - 1; token >= first; --token) {
            if (!scan.counts(token)) continue;
            const float *const after = states + token * area, inverse = inverses[token];
            if (inverse == 0) {  // what reaches an impossible outcome may well be NaN
                fill_zero(pull, area);
                continue;
            }
            Vec along = {};
            for (Index i = 0; i < area; i += W) {
                const Vec entries = load(pull + i, area - i);
                along += entries * load(after + i, area - i), store(pull + i, entries * inverse);
            }
            const float of_trace = (upstream[token] - sum(along)) * inverse;
            for (Index i = 0; i < area; i += dim + 1) pull[i] += of_trace;
            scan.step_back(token, part, stepper, token == first ? scan.start + sequence * area : after - area, pull);
        }
        if (start_gradient) scan.copy(pull, start_gradient + sequence * area);
    });
    scan.write_kraus_gradient();
}
