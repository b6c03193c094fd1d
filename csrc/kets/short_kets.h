// Matrix kernels for kets of a few entries, where packing for `Gemm` would cost more than the arithmetic.
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"

constexpr Index SHORT_DIM = 16;

// Like `gram`, for kets that fit in `Vectors` vectors.
template <bool kComplex, int Vectors>
void gram_of_short(const Kets& kets, const float* coefficients, Index count, float* packed) {
    const Index dim = kets.dim;
    Vec totals[SHORT_DIM][Vectors], parts[SHORT_DIM][Vectors];
    for (Index i = 0; i < dim; ++i)
        for (int v = 0; v < Vectors; ++v) totals[i][v] = parts[i][v] = Vec{};
    for (Index token = 0; token < count; ++token) {
        if (kets.norms[token] != 0) {
            const float inverse = 1 / kets.norms[token];
            alignas(64) float of_re[Vectors * W], of_im[Vectors * W];
            Number<Vec, kComplex> ket[Vectors];
            for (int v = 0; v < Vectors; ++v) {
                const Index rest = std::max<Index>(dim - v * W, 0);
                ket[v] = load_numbers<kComplex>(kets.row(token) + (1 + kComplex) * v * W, rest) * inverse;
                if constexpr (kComplex) {
                    store(of_re + v * W, (ket[v].re + ket[v].im) * coefficients[token]);
                    store(of_im + v * W, (ket[v].im - ket[v].re) * coefficients[token]);
                } else {
                    store(of_re + v * W, ket[v].re * coefficients[token]);
                }
            }
            for (Index i = 0; i < dim; ++i) {
                for (int v = 0; v < Vectors; ++v) {
                    parts[i][v] += of_re[i] * ket[v].re;
                    if constexpr (kComplex) parts[i][v] += of_im[i] * ket[v].im;
                }
            }
        }
        if (token % 256 != 255) continue;  // two levels keep a long sum accurate
        for (Index i = 0; i < dim; ++i)
            for (int v = 0; v < Vectors; ++v) totals[i][v] += parts[i][v], parts[i][v] = Vec{};
    }
    for (Index i = 0; i < dim; ++i)
        for (int v = 0; v < Vectors && v * W < dim; ++v)
            store(packed + i * dim + v * W, totals[i][v] + parts[i][v], dim - v * W);
}

// Like `apply`, for kets that fit in `Vectors` vectors.
template <bool kComplex, int Vectors>
void apply_to_short(const float* hermitian, float scale, const Kets& kets, Index count, float* images) {
    const Index dim = kets.dim;
    Complex columns[SHORT_DIM][Vectors];
    for (Index j = 0; j < dim; ++j) {
        for (int v = 0; v < Vectors; ++v) {
            const Complex row = load_complex(hermitian + 2 * (j * dim + v * W), std::max<Index>(dim - v * W, 0));
            columns[j][v].re = row.re * scale, columns[j][v].im = row.im * -scale;
        }
    }
    for (Index token = 0; token < count; ++token) {
        if (kets.norms[token] == 0) continue;
        const float inverse = 1 / kets.norms[token], *const ket = kets.row(token);
        Number<Vec, kComplex> image[Vectors] = {};
        for (Index j = 0; j < dim; ++j) {
            const auto entry = splat_number<kComplex>(ket + (1 + kComplex) * j) * inverse;
            for (int v = 0; v < Vectors; ++v) {
                if constexpr (kComplex) image[v] = image[v] + get(&columns[j][v]) * entry;
                else image[v].re += columns[j][v].re * entry.re;
            }
        }
        for (int v = 0; v < Vectors && v * W < dim; ++v)
            store_numbers(images + token * kets.floats() + (1 + kComplex) * v * W, image[v], dim - v * W);
    }
}

// Returns whether the kets are short. If so, it calls body(is_complex, vectors) with both as compile-time constants.
template <class Body>
INLINE bool if_short(Engine engine, const Kets& kets, Index count, const Body& body) {
    const auto with_field = [&](auto vectors) {
        kets.real ? body(std::false_type{}, vectors) : body(std::true_type{}, vectors);
    };
    if (kets.dim > std::min<Index>(SHORT_DIM, 2 * W) || (engine.threads > 1 && count > 4096)) return false;
    kets.dim <= W ? with_field(std::integral_constant<int, 1>{}) : with_field(std::integral_constant<int, 2>{});
    return true;
}
