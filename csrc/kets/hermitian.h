// The Hermitian part of a matrix, from and to complex or packed form.
//
// A packed Hermitian matrix is the real matrix S = Re + Im. Its symmetric part is Re, and its antisymmetric part is Im.
#pragma once

#include "simd/vec.h"

INLINE Mask transposed_lanes(int side) { return lane_numbers() % side * side + lane_numbers() / side; }

// What an entry gives to its mirror image.
template <bool Packs>
INLINE Complex for_mirror(Complex x) {
    return {Packs ? x.re - x.im : x.re, x.im};
}

// target = scale (U + U†). If only one of the two is real, that one is packed. If both are, they are plain real
// matrices.
template <bool FromComplex, bool ToComplex>
void add_adjoint(int threads, const float* matrix, Index dim, float* target, float scale) {
    constexpr Index FROM = 1 + FromComplex, TO = 1 + ToComplex;
    constexpr bool TWO_PLANES = FromComplex && ToComplex, PACKS = FromComplex && !ToComplex;
    const auto read = [=](Index at, Index count) __attribute__((always_inline)) {
        const Complex value =
            FromComplex ? load_complex(matrix + 2 * at, count) : Complex{load(matrix + at, count), Vec{}};
        return value * scale;  // before the sum, which may overflow
    };
    const auto write = [=](Index at, Complex own, Complex mirror, Index count) __attribute__((always_inline)) {
        const Vec im = FromComplex ? own.im - mirror.im : own.re - mirror.re;
        if (ToComplex) store_complex(target + 2 * at, {own.re + mirror.re, im}, count);
        else store(target + at, (FromComplex ? own.re + own.im : own.re) + mirror.re, count);
    };
    if (dim * dim <= W) {  // one vector holds it all
        const Mask mirrored = dim == 4 ? transposed_lanes(4) : dim == 3 ? transposed_lanes(3) : transposed_lanes(2);
        const Complex own = read(0, dim * dim);
        return write(0, own, permute(for_mirror<PACKS>(own), mirrored), dim * dim);
    }
    const auto tile = [=](Index top, Index left, Index height, Index width) __attribute__((always_inline)) {
        Vec re[W], im[W];
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) {
            if (dim > 64) prefetch(matrix + FROM * ((left + i + 2 * W) * dim + top), FROM * W);
            const Complex value = i < width ? for_mirror<PACKS>(read((left + i) * dim + top, height)) : Complex{};
            re[i] = value.re, im[i] = value.im;
        }
        transpose(re);
        if (TWO_PLANES) transpose(im);
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) {
            if (i >= height) break;
            const Index at = (top + i) * dim + left;
            if (dim > 64) prefetch(matrix + FROM * (at + 4 * W), FROM * W);
            write(at, read(at, width), {re[i], TWO_PLANES ? im[i] : Vec{}}, width);
        }
    };
    if (dim <= W) return tile(0, 0, dim, dim);
    parallel_ranges(threads, ceil_div(dim, W), (FROM + TO) * W * dim, [&](Index begin, Index end, int) {
        for (Index top = begin * W; top < end * W; top += W) {
            for (Index left = 0; left < dim; left += W) {
                if (top + W <= dim && left + W <= dim) tile(top, left, W, W);
                else tile(top, left, std::min<Index>(W, dim - top), std::min<Index>(W, dim - left));
            }
        }
    });
}

inline void add_adjoint(int threads, const float* matrix, Index dim, float* target, float scale = 1) {
    add_adjoint<true, true>(threads, matrix, dim, target, scale);
}
inline void unpack(int threads, const float* packed, Index dim, float* matrix) {
    add_adjoint<false, true>(threads, packed, dim, matrix, 0.5f);
}
inline void pack_hermitian_part(int threads, const float* matrix, Index dim, float* packed) {
    add_adjoint<true, false>(threads, matrix, dim, packed, 0.5f);
}
