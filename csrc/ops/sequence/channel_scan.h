using Real = float;
#include "sequence/scan_step.h"

inline void forward(const Call& call) {
    const Scan scan(call, 1, nullptr);
    const float* const inputs = call.operand("inputs");
    float* const result = call.buffer("result");
    scan.for_each_sequence([&](Index sequence, Index, const Stepper& stepper, float*) {
        const float* before = scan.start + sequence * scan.area;
        for (Index token = sequence * scan.tokens; token < (sequence + 1) * scan.tokens; ++token) {
            const float* const input = inputs + token * scan.area;
            float* const after = result + token * scan.area;
            const auto put = [=](Index at, Vec value, Index valid) {
                store(after + at, value + load(input + at, valid), valid);
            };
            scan.counts(token) ? stepper.step(before, scan.operators(token), put) : scan.copy(before, after);
            before = after;
        }
    });
}

inline void backward(const Call& call) {
    Scan scan(call, 1, nullptr);
    const Index area = scan.area;
    const float *const states = call.buffer("result"), *const upstream = call.upstream("result");
    float *const start_gradient = call.gradient("start"), *const inputs_gradient = call.gradient("inputs");
    scan.for_each_sequence([&](Index sequence, Index part, const Stepper& stepper, float* pull) {
        const Index first = sequence * scan.tokens;
        fill_zero(pull, padded(area));
        for (Index token = first + scan.tokens - 1; token >= first; --token) {
            const bool counts = scan.counts(token);
            for (Index i = 0; i < area; i += W) {
                const Vec total = load(pull + i) + load(upstream + token * area + i, area - i);
                store(pull + i, total);
                if (inputs_gradient) store(inputs_gradient + token * area + i, counts ? total : Vec{}, area - i);
            }
            const float* const before = token == first ? scan.start + sequence * area : states + (token - 1) * area;
            if (counts) scan.step_back(token, part, stepper, before, pull);
        }
        if (start_gradient) scan.copy(pull, start_gradient + sequence * area);
    });
    scan.write_kraus_gradient();
}
