// The inverse L⁻¹ of the Cholesky factor of A = L L†.
//
// Row by row, elimination turns [A | I] into [L† | L⁻¹]. A matrix that is not positive definite gives NaN.
#pragma once

#include "gemm/blocked.h"

// Subtracts Σ_k factors[k] rows[k], for k in [first_row, i), from `Vectors` vectors of `target` that start at column j.
template <int Vectors>
INLINE void subtract_rows(const float* rows, Index pitch, Index first_row, Index i, const float* factors, Index j,
                          float* target) {
    Complex sums[Vectors] = {};
    for (Index k = first_row; k < i; ++k) {
        const float *const re = rows + 2 * k * pitch + j, *const im = re + pitch;
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
            const Vec x = load(re + v * W), y = load(im + v * W);
            sums[v].re += factors[2 * k] * x, sums[v].im += factors[2 * k] * y;
            sums[v].re -= factors[2 * k + 1] * y, sums[v].im += factors[2 * k + 1] * x;
        }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v)
        add_to(target + j + v * W, -sums[v].re), add_to(target + pitch + j + v * W, -sums[v].im);
}

inline void forward(const Call& call) {
    constexpr int VECTORS = QLAYERS_REGISTERS / 8;
    const Index dim = call.size("dim"), pitch = round_up(dim, VECTORS * W) + W;
    const float* const gram = call.operand("gram");
    float* const result = call.buffer("result");
    const Scratch<float> upper(2 * dim * pitch), lower(2 * dim * pitch), factors(2 * dim);
    fill_zero(upper, 2 * dim * pitch), fill_zero(lower, 2 * dim * pitch);
    for (Index i = 0; i < dim; ++i) {
        float *const r = upper + 2 * i * pitch, *const inverse = lower + 2 * i * pitch;
        ComplexRows{gram, dim, 1, 1}(i, 0, dim, r, r + pitch);
        inverse[i] = 1;
        for (Index k = 0; k < i; ++k)
            factors[2 * k] = upper[2 * k * pitch + i], factors[2 * k + 1] = -upper[(2 * k + 1) * pitch + i];
        const Index block = i / (VECTORS * W) * (VECTORS * W);
        for (Index j = block; j < dim; j += VECTORS * W) subtract_rows<VECTORS>(upper, pitch, 0, i, factors, j, r);
        for (Index j = 0; j <= block; j += VECTORS * W) subtract_rows<VECTORS>(lower, pitch, j, i, factors, j, inverse);
        const float scale = 1 / std::sqrt(r[i]);
        for (Index j = 0; j < 2 * pitch; j += W)
            store(r + j, load(r + j) * scale), store(inverse + j, load(inverse + j) * scale);
        IntoComplexRows{result, dim}(i, 0, dim, inverse, inverse + pitch);
    }
}
