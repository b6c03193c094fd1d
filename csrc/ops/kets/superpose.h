// The normalised weighted sum of unit kets, from amplitudes and phases or from real or complex kets.
#pragma once

#include "kets/kets.h"
#include "kets/polar_rows.h"
#include "kets/superpose.h"

// A single complex ket of weight one only needs to be normalised.
inline bool only_scales(const Superposition& sum, const Tokens& all) {
    return sum.tokens == 1 && all.dtype == Dtype::complex64 && !sum.weights && !all.mask;
}

inline void forward(const Call& call) {
    const Superposition sum(call);
    const Tokens all(call, sum.tokens);
    if (!only_scales(sum, all)) return superpose(sum, all);
    const Index floats = 2 * sum.dim;
    parallel_ranges(sum.threads, sum.batch, 2 * floats, [&](Index begin, Index end, int) {
        for (Index state = begin; state < end; ++state) {
            const float* const ket = static_cast<const float*>(all.amplitude) + state * floats;
            const float inverse = inverse_of(sum.lengths[state] = norm_of(ket, floats));
            scale_floats(ket, inverse, floats, sum.result + state * floats);
        }
    });
}

// Real kets get only the real part of `grad`. `coefficients` is followed by room for as many floats again.
inline void pull_back_real(const Superposition& sum, const Tokens& all, Index state, float* grad, float* coefficients,
                           double total) {
    const Index tokens = sum.tokens, dim = sum.dim, first = state * tokens;
    const Kets kets = Kets{static_cast<const float*>(all.amplitude), sum.norms, dim, true}.from(first);
    float *const gradient = static_cast<float*>(all.amplitude_gradient), *const norm_gradients = coefficients + tokens;
    for (Index i = 0; i < dim; i += W) store(grad + i, load_complex(grad + 2 * i, dim - i).re);
    for (Index l = 0; l < tokens; ++l) norm_gradients[l] = sum.by_norm ? kets.dot(l, grad) : 0;
    if (sum.by_norm) sum.weigh_backward(state, coefficients, total, norm_gradients);
    for (Index l = 0; l < tokens; ++l) {
        const float along = kets.dot(l, grad);
        if (sum.weights_gradient) sum.weights_gradient[first + l] = along;
        if (!gradient) continue;
        copy_bytes(gradient + (first + l) * dim, grad, dim * sizeof(float));
        kets.pull_back(l, gradient + (first + l) * dim, along, coefficients[l], norm_gradients[l]);
    }
}

inline void backward(const Call& call) {
    const Superposition sum(call);
    const Tokens all(call, sum.tokens);
    if (only_scales(sum, all)) {
        return parallel_ranges(
            sum.threads, all.amplitude_gradient ? sum.batch : 0, 6 * sum.dim, [&](Index begin, Index end, int) {
                for (Index state = begin; state < end; ++state)
                    pull_back_sum(sum, state, static_cast<float*>(all.amplitude_gradient) + 2 * state * sum.dim);
            });
    }
    const Index tokens = sum.tokens, dim = sum.dim, pitch = padded(dim);
    const auto pull_back = [&](Index state, const TokenSource& source, float* scratch) {
        const Index first = state * tokens;
        const float* const norms = sum.norms + first;
        float *const grad = scratch, *const unit = scratch + 2 * pitch;
        float *const coefficients = scratch + 4 * pitch, *const gradients = coefficients + tokens;
        pull_back_sum(sum, state, grad);
        const double total = sum.weigh(state, coefficients);
        if (all.dtype == Dtype::float32 && !all.phase)
            return pull_back_real(sum, all, state, grad, coefficients, total);
        if (sum.by_norm) {  // each norm's gradient depends on every token
            for (Index l = 0; l < tokens; ++l) {
                if (norms[l] != 0) store_unit(source.read(first + l), norms[l], unit);
                gradients[l] = norms[l] == 0 ? 0 : scaled_dot(unit, 1, grad, 2 * dim);
            }
            sum.weigh_backward(state, coefficients, total, gradients);
        }
        for (Index l = 0; l < tokens; ++l) {
            float along = 0;
            if (norms[l] == 0) source.clear_gradient(first + l);
            else along = source.pull_back(first + l, grad, coefficients[l], norms + l, sum.by_norm ? gradients[l] : 0);
            if (sum.weights_gradient) sum.weights_gradient[first + l] = along;
        }
    };
    for_each_with_source(all, sum.batch, 4 * (tokens + 1) * dim, 4 * pitch + 2 * tokens, pull_back);
}
