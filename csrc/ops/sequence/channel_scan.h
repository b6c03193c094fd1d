// Every state h_t = Σ_k K_k h_{t−1} K_k† + ρ_t of a sequence, on packed matrices.
#pragma once

#include "sequence/scan.h"

template <bool kComplex>
void scan_forward(const Call& call) {
    const Scan<float, kComplex> scan(call, 1, nullptr);
    const float* const inputs = call.operand("inputs");
    float* const result = call.buffer("result");
    scan.for_each_sequence([&](Index sequence, Index, const auto& stepper, const float* before, float*) {
        for (Index token = sequence * scan.tokens; token < (sequence + 1) * scan.tokens; ++token) {
            float* const after = result + token * scan.area;
            if (scan.is_live(token)) {
                stepper.step(before, scan.operators(0), after);
                stepper.add(after, inputs + token * scan.area, after);
            } else {
                scan.copy(before, after);
            }
            before = after;
        }
    });
}

template <bool kComplex>
void scan_backward(const Call& call) {
    Scan<float, kComplex> scan(call, 1, nullptr);
    const Index area = scan.area;
    const float *const states = call.buffer("result"), *const upstream = call.upstream("result");
    float *const start_gradient = call.gradient("start"), *const inputs_gradient = call.gradient("inputs");
    scan.for_each_sequence([&](Index sequence, Index part, const auto& stepper, const float* start, float* grad) {
        const Index first = sequence * scan.tokens;
        for (Index token = first + scan.tokens - 1; token >= first; --token) {
            stepper.add(grad, upstream + token * area, grad);
            if (!scan.is_live(token)) {
                if (inputs_gradient) fill_zero(inputs_gradient + token * area, area);
                continue;
            }
            if (inputs_gradient) scan.copy(grad, inputs_gradient + token * area);
            scan.step_back(token, part, stepper, token == first ? start : states + (token - 1) * area, grad);
        }
        if (start_gradient) scan.copy(grad, start_gradient + sequence * area);
    });
    scan.write_kraus_gradient();
}

inline void forward(const Call& call) { (call.is_complex("kraus") ? scan_forward<true> : scan_forward<false>)(call); }
inline void backward(const Call& call) {
    (call.is_complex("kraus") ? scan_backward<true> : scan_backward<false>)(call);
}
