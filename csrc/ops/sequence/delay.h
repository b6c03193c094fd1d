// Σ_n scales[n] ⊙ values[t − n, n] at each step t, so that term n of a step arrives n steps later.
#pragma once

#include "simd/vec.h"

inline void forward(const Call& call) {
    const Index tokens = call.size("tokens"), terms = call.size("terms"), width = call.size("operators");
    const float *const values = call.operand("values"), *const scales = call.operand("scales");
    float* const result = call.buffer("result");
    parallel_ranges(call.threads, call.size("batch") * tokens, terms * width, [&](Index begin, Index end, int) {
        for (Index token = begin; token < end; ++token) {
            const Index arrived = std::min(terms, token % tokens + 1);
            for (Index g = 0; g < width; g += W) {
                Vec total = {};
                for (Index n = 0; n < arrived; ++n)
                    total += load(scales + n * width + g, width - g) *
                             load(values + ((token - n) * terms + n) * width + g, width - g);
                store(result + token * width + g, total, width - g);
            }
        }
    });
}

inline void backward(const Call& call) {
    const Index tokens = call.size("tokens"), terms = call.size("terms"), width = call.size("operators");
    const float *const values = call.operand("values"), *const scales = call.operand("scales");
    const float* const upstream = call.upstream("result");
    float *const values_gradient = call.gradient("values"), *const scales_gradient = call.gradient("scales");
    // Runs of steps are summed separately, so the order of the sums does not depend on the threads.
    constexpr Index RUN = 64;
    const Index steps = call.size("batch") * tokens, runs = ceil_div(steps, RUN), size = terms * width;
    const Scratch<float> sums(scales_gradient ? runs * size : 0);
    parallel_ranges(call.threads, runs, 2 * RUN * size, [&](Index begin, Index end, int) {
        if (scales_gradient) fill_zero(sums + begin * size, (end - begin) * size);
        for (Index token = begin * RUN; token < std::min(steps, end * RUN); ++token) {
            const Index arriving = tokens - token % tokens;
            for (Index n = 0; n < terms; ++n) {
                for (Index at = n * width, left = width; left > 0; at += W, left -= W) {
                    const Vec grad = n < arriving ? load(upstream + token * width + at, left) : Vec{};
                    if (values_gradient)
                        store(values_gradient + token * size + at, grad * load(scales + at, left), left);
                    if (!scales_gradient || n >= arriving) continue;
                    add_to(sums + token / RUN * size + at, grad * load(values + token * size + at, left), left);
                }
            }
        }
    });
    for (Index at = 0; scales_gradient && at < size; at += W) {
        Vec total = {};
        for (Index run = 0; run < runs; ++run) total += load(sums + run * size + at, size - at);
        store(scales_gradient + at, total, size - at);
    }
}
