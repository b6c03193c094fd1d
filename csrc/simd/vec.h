// SIMD vectors of W floats or of WD doubles, and the basic operations on them.
//
// Wherever a function takes a `count`, that is the number of valid elements from the pointer on. It may exceed the
// width of a vector.
#pragma once

#include "binding/call.h"
#include "simd/number.h"

// Unless a SIMD level has set these, they are those of the baseline: SSE2 or NEON.
#ifndef QLAYERS_WIDTH
#define QLAYERS_WIDTH 4
#if defined(__aarch64__)
#define QLAYERS_REGISTERS 32
#else
#define QLAYERS_REGISTERS 16
#endif
#endif

#ifndef QLAYERS_LEVEL
using namespace qlayers;  // for a header that is compiled alone, outside a level's namespace
#endif

template <class Real>
struct Simd {
    static constexpr int width = 4 * QLAYERS_WIDTH / sizeof(Real);
    typedef Real Vec __attribute__((vector_size(4 * QLAYERS_WIDTH)));
    // This is used instead of memcpy, whose stores may alias any variable and so keep pointers out of registers.
    typedef Real Unaligned __attribute__((vector_size(4 * QLAYERS_WIDTH), aligned(sizeof(Real))));
};
template <class Real>
using VecOf = typename Simd<Real>::Vec;

constexpr int W = Simd<float>::width, WD = Simd<double>::width;
using Vec = VecOf<float>;
using Doubles = VecOf<double>;
using Bits = std::uint32_t __attribute__((vector_size(4 * W)));
using Mask = std::int32_t __attribute__((vector_size(4 * W)));
using Halves = std::uint16_t __attribute__((vector_size(2 * W)));
using Bytes = std::int8_t __attribute__((vector_size(W)));
using Complex = Number<Vec, true>;

template <bool kComplex>
INLINE Number<Vec, kComplex> operator*(Number<Vec, kComplex> x, float y) {
    return x * (y - Vec{});
}

// These copy the two parts separately, since GCC may otherwise copy the struct through the stack.
INLINE Complex get(const Complex* source) { return {source->re, source->im}; }
INLINE void put(Complex* target, Complex value) { target->re = value.re, target->im = value.im; }

INLINE Index padded(Index count) { return round_up(count, W); }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec absolute(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }
INLINE Bits select(Mask mask, Bits yes, Bits no) { return (Bits(mask) & yes) | (~Bits(mask) & no); }
INLINE Vec select(Mask mask, Vec yes, Vec no) { return Vec(select(mask, Bits(yes), Bits(no))); }

template <class Real>
INLINE VecOf<Real> load(const Real* source) {
    return *reinterpret_cast<const typename Simd<Real>::Unaligned*>(source);
}
template <class Real>
INLINE void store(Real* target, VecOf<Real> value) {
    *reinterpret_cast<typename Simd<Real>::Unaligned*>(target) = value;
}
template <class Real>
INLINE void add_to(Real* target, VecOf<Real> value) {
    store(target, load(target) + value);
}

// `load_few` and `store_few` move fewer than W elements. `any_above` says whether any lane exceeds a limit, and
// `lanes_of` turns a mask into one bit for each lane.
#if QLAYERS_WIDTH == 16
INLINE __mmask16 first_lanes(Index count) { return __mmask16((1u << count) - 1); }
INLINE Vec load_few(const float* source, Index count) { return _mm512_maskz_loadu_ps(first_lanes(count), source); }
INLINE void store_few(float* target, Vec value, Index count) {
    _mm512_mask_storeu_ps(target, first_lanes(count), value);
}
INLINE bool any_above(Vec x, float limit) { return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ); }
INLINE unsigned lanes_of(Mask mask) { return _mm512_movepi32_mask(__m512i(mask)); }
#elif QLAYERS_WIDTH == 8
INLINE __m256i first_lanes(Index count) { return __m256i(Mask{0, 1, 2, 3, 4, 5, 6, 7} < int(count)); }
INLINE Vec load_few(const float* source, Index count) { return _mm256_maskload_ps(source, first_lanes(count)); }
// This stores in pieces, since a masked store takes tens of cycles on some CPUs.
INLINE void store_few(float* target, Vec value, Index count) {
    if (count <= 0) return;
    __m128 four = _mm256_castps256_ps128(value);
    if (count & 4) _mm_storeu_ps(target, four), four = _mm256_extractf128_ps(value, 1), target += 4;
    if (count & 2) _mm_storel_pi(reinterpret_cast<__m64*>(target), four), four = _mm_movehl_ps(four, four), target += 2;
    if (count & 1) _mm_store_ss(target, four);
}
INLINE bool any_above(Vec x, float limit) { return _mm256_movemask_ps(Vec(x > limit)); }
INLINE unsigned lanes_of(Mask mask) { return _mm256_movemask_ps(Vec(mask)); }
#else
template <class Real>
INLINE VecOf<Real> load_few(const Real* source, Index count) {
    if constexpr (sizeof(Real) == 8) return VecOf<Real>{count > 0 ? source[0] : 0, 0};
    else return Vec{count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
}
template <class Real>
INLINE void store_few(Real* target, VecOf<Real> value, Index count) {
#pragma GCC unroll 4
    for (int i = 0; i < Simd<Real>::width - 1; ++i)
        if (count > i) target[i] = value[i];
}
INLINE bool any_above(Vec x, float limit) {
    const Mask above = x > limit;
    return above[0] | above[1] | above[2] | above[3];
}
INLINE unsigned lanes_of(Mask mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }
#endif

#if QLAYERS_WIDTH > 4
// The masked instructions move a double as two floats.
INLINE Doubles load_few(const double* source, Index count) {
    return Doubles(load_few(reinterpret_cast<const float*>(source), 2 * count));
}
INLINE void store_few(double* target, Doubles value, Index count) {
    store_few(reinterpret_cast<float*>(target), Vec(value), 2 * count);
}
#endif

// Lanes past the count load as zero and are not stored.
template <class Real>
INLINE VecOf<Real> load(const Real* source, Index count) {
    return count >= Simd<Real>::width ? load(source) : load_few(source, count);
}
template <class Real>
INLINE void store(Real* target, VecOf<Real> value, Index count) {
    count >= Simd<Real>::width ? store(target, value) : store_few(target, value, count);
}
INLINE void add_to(float* target, Vec value, Index count) { store(target, load(target, count) + value, count); }

template <class Vector>
constexpr int WIDTH_OF = sizeof(Vector) / sizeof(Vector{}[0]);

// Lane i of the result is lane Pattern::from(i) of a followed by b.
template <class Pattern, class Vector, int... Lane>
INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pattern::from(Lane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Pattern::from(Lane)...});
#endif
}
template <class Pattern, class Vector>
INLINE Vector shuffle(Vector a, Vector b) {
    return shuffle<Pattern>(a, b, std::make_integer_sequence<int, WIDTH_OF<Vector>>{});
}
template <int Half, int Width = W>
struct Zip {
    static constexpr int from(int lane) { return Half * Width / 2 + lane / 2 + lane % 2 * Width; }
};
template <int Parity>
struct Unzip {
    static constexpr int from(int lane) { return 2 * lane + Parity; }
};
template <int Distance>
struct Swap {
    static constexpr int from(int lane) { return lane ^ Distance; }
};

// The sum over all lanes.
template <class Vector, int Distance = WIDTH_OF<Vector> / 2>
INLINE auto sum(Vector x) {
    if constexpr (Distance == 0) return +x[0];
    else return sum<Vector, Distance / 2>(x + shuffle<Swap<Distance>>(x, x));
}

// Reduces N vectors at once. Sum i ends up in lane i % width of vectors[i / width].
template <int N, class Vector, int Lanes = WIDTH_OF<Vector>>
INLINE void sum_each(Vector* vectors) {
    if constexpr (Lanes > 1) {
#pragma GCC unroll 8
        for (int i = 0; i < (N + 1) / 2; ++i) {
            const Vector a = vectors[2 * i], b = vectors[2 * i + 1 < N ? 2 * i + 1 : 2 * i];
            vectors[i] = shuffle<Unzip<0>>(a, b) + shuffle<Unzip<1>>(a, b);
        }
        sum_each<(N + 1) / 2, Vector, Lanes / 2>(vectors);
    }
}

template <int... Lane>
INLINE Mask lane_numbers(std::integer_sequence<int, Lane...>) {
    return Mask{Lane...};
}
INLINE Mask lane_numbers() { return lane_numbers(std::make_integer_sequence<int, W>{}); }

// Lane i of the result is lane order[i] of x.
INLINE Vec permute(Vec x, Mask order) {
#if QLAYERS_WIDTH == 16
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(order), x);
#elif QLAYERS_WIDTH == 8
    return _mm256_permutevar8x32_ps(x, __m256i(order));
#else
    return Vec{x[order[0] & 3], x[order[1] & 3], x[order[2] & 3], x[order[3] & 3]};
#endif
}
INLINE Complex permute(Complex x, Mask order) { return {permute(x.re, order), permute(x.im, order)}; }

// Multiplies interleaved complex numbers by i.
INLINE Vec times_i(Vec pairs) { return Vec(Bits(shuffle<Swap<1>>(pairs, pairs)) ^ (~Bits(lane_numbers()) << 31)); }

// These two convert between interleaved complex numbers in memory and separate vectors of parts.
INLINE Complex load_complex(const float* source, Index count) {
    Vec low, high = {};
    if (count >= W) {
        low = load(source), high = load(source + W);
    } else {
        low = load(source, 2 * count);
        if (2 * count > W) high = load_few(source + W, 2 * count - W);
    }
    return {shuffle<Unzip<0>>(low, high), shuffle<Unzip<1>>(low, high)};
}

INLINE void store_complex(float* target, Complex value, Index count) {
    const Vec low = shuffle<Zip<0>>(value.re, value.im), high = shuffle<Zip<1>>(value.re, value.im);
    if (count >= W) {
        store(target, low), store(target + W, high);
    } else {
        store(target, low, 2 * count);
        if (2 * count > W) store_few(target + W, high, 2 * count - W);
    }
}

// These two convert the first WD floats to doubles, and back.
template <class Vector>
INLINE Doubles widened(Vector x) {
    // Compilers would split a conversion of generic vectors into several instructions.
#if QLAYERS_WIDTH == 16
    __m256 half;
    return std::memcpy(&half, &x, sizeof(half)), _mm512_maskz_cvtps_pd(0xff, half);
#elif QLAYERS_WIDTH == 8
    __m128 half;
    return std::memcpy(&half, &x, sizeof(half)), _mm256_cvtps_pd(half);
#else
    return Doubles{x[0], x[1]};
#endif
}
INLINE Vec narrowed(Doubles x) {
    typedef float Half __attribute__((vector_size(2 * W)));
    const Half half = __builtin_convertvector(x, Half);
    Vec result = {};
    return std::memcpy(&result, &half, sizeof(half)), result;
}

// These two move real or complex numbers that are float32 in memory, and float32 or float64 in registers.
template <bool kComplex, class Real = float>
INLINE Number<VecOf<Real>, kComplex> load_numbers(const float* source, Index count) {
    if constexpr (sizeof(Real) == 4 && kComplex) return load_complex(source, count);
    else if constexpr (sizeof(Real) == 4) return {load(source, count)};
    else if constexpr (kComplex) {
        const Vec pairs = load(source, 2 * count);
        return {widened(shuffle<Unzip<0>>(pairs, pairs)), widened(shuffle<Unzip<1>>(pairs, pairs))};
    } else if (count >= W / 2) {
        typedef float Half __attribute__((vector_size(2 * W), aligned(4)));
        return {widened(Half(*reinterpret_cast<const Half*>(source)))};
    } else return {widened(load_few(source, count))};
}

template <class Vector, bool kComplex>
INLINE void store_numbers(float* target, Number<Vector, kComplex> value, Index count) {
    if constexpr (WIDTH_OF<Vector> == W && kComplex) store_complex(target, value, count);
    else if constexpr (WIDTH_OF<Vector> == W) store(target, value.re, count);
    else if constexpr (kComplex) store(target, shuffle<Zip<0>>(narrowed(value.re), narrowed(value.im)), 2 * count);
    else if (count >= W / 2) {
        const Vec floats = narrowed(value.re);
        std::memcpy(target, &floats, 2 * W);
    } else store_few(target, narrowed(value.re), count);
}

// Broadcasts the number at an address to every lane.
template <bool kComplex>
INLINE Number<Vec, kComplex> splat_number(const float* source) {
    if constexpr (kComplex) return {splat(source[0]), splat(source[1])};
    else return {splat(source[0])};
}

// In the planar layout, the imaginary parts, if there are any, lie `step` floats after the real parts.
template <bool kComplex>
INLINE Number<Vec, kComplex> load_planar(const float* source, Index step, Index count = W) {
    if constexpr (kComplex) return {load(source, count), load(source + step, count)};
    else return {load(source, count)};
}
template <bool kComplex>
INLINE void store_planar(float* target, Index step, Number<Vec, kComplex> value) {
    store(target, value.re);
    if constexpr (kComplex) store(target + step, value.im);
}
template <bool kComplex>
INLINE void interleave(const float* planar, Index step, Index count, float* target) {
    for (Index i = 0; i < count; i += W)
        store_numbers(target + (kComplex ? 2 : 1) * i, load_planar<kComplex>(planar + i, step), count - i);
}

// Adds the sum over the lanes to the one number at an address.
template <bool kComplex>
INLINE void add_sum(float* target, Number<Vec, kComplex> value) {
    target[0] += sum(value.re);
    if constexpr (kComplex) target[1] += sum(value.im);
}

template <class Vector, int Width>
INLINE void transpose(Vector (&rows)[Width]) {
#pragma GCC unroll 4
    for (int round = 1; round < Width; round *= 2) {
        Vector zipped[Width];
#pragma GCC unroll 8
        for (int i = 0; i < Width / 2; ++i) {
            zipped[2 * i] = shuffle<Zip<0, Width>>(rows[i], rows[i + Width / 2]);
            zipped[2 * i + 1] = shuffle<Zip<1, Width>>(rows[i], rows[i + Width / 2]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < Width; ++i) rows[i] = zipped[i];
    }
}

// `Zip` within each group of four lanes, and `Zip` of whole groups. Each is one instruction, while `Zip` may take
// three.
template <int Half>
struct ZipInFours {
    static constexpr int from(int lane) { return lane / 4 * 4 + Half * 2 + lane % 4 / 2 + lane % 2 * W; }
};
template <int Half>
struct ZipFours {
    static constexpr int from(int lane) { return Half * W / 2 + lane / 8 * 4 + lane % 4 + lane / 4 % 2 * W; }
};

// Transposes each 4 x 4 block in place, and then swaps the blocks.
INLINE void transpose(Vec (&rows)[W]) {
    Vec zipped[W];
#pragma GCC unroll 2
    for (int round = 0; round < 2; ++round) {
#pragma GCC unroll 8
        for (int i = 0; i < W; i += 2) {
            const int first = i / 4 * 4 + i % 4 / 2;
            zipped[i] = shuffle<ZipInFours<0>>(rows[first], rows[first + 2]);
            zipped[i + 1] = shuffle<ZipInFours<1>>(rows[first], rows[first + 2]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) rows[i] = zipped[i];
    }
#pragma GCC unroll 2
    for (int round = 4; round < W; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < W / 2; ++i) {
            zipped[i / 4 * 8 + i % 4] = shuffle<ZipFours<0>>(rows[i], rows[i + W / 2]);
            zipped[i / 4 * 8 + i % 4 + 4] = shuffle<ZipFours<1>>(rows[i], rows[i + W / 2]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i) rows[i] = zipped[i];
    }
}

INLINE void prefetch(const float* start, Index floats) {
    for (Index i = 0; i < floats; i += 16) __builtin_prefetch(start + i, 0, 2);
}

// An empty tensor may have a null address, which memmove and memset do not allow even for zero bytes.
INLINE void copy_bytes(void* target, const void* source, Index count) {
    if (count > 0) std::memmove(target, source, count);
}

INLINE Vec square_root(Vec x) {
#if QLAYERS_WIDTH == 16
    return _mm512_maskz_sqrt_ps(0xffff, x);
#elif QLAYERS_WIDTH == 8
    return _mm256_sqrt_ps(x);
#else
    return Vec{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

INLINE void fill_zero(float* target, Index count) {
    if (count > 0) std::memset(target, 0, count * sizeof(float));
}
INLINE void fill_zero(double* target, Index count) { fill_zero(reinterpret_cast<float*>(target), 2 * count); }

__attribute__((noinline)) inline Complex exp_i_of_large(Vec angle) {
    Complex result;
    for (int i = 0; i < W; ++i) result.re[i] = std::cos(angle[i]), result.im[i] = std::sin(angle[i]);
    return result;
}

// Computes exp(i angle), to about 1e-7.
INLINE Complex exp_i(Vec angle) {
    // Below this limit, the products of `turns` with the three short pieces of pi are exact (Cody-Waite reduction).
    if (__builtin_expect(any_above(absolute(angle), 12000), 0)) return exp_i_of_large(angle);
    const float rounder = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
    const Vec shifted = angle * 0.318309886f + rounder, turns = shifted - rounder;
    Vec x = angle - turns * 3.140625f;
    x -= turns * 9.670257568359375e-4f;
    x -= turns * 6.278329571e-7f;
    const Vec s = x * x;
    const Vec odd = (((-2.3889859e-8f * s + 2.7525562e-6f) * s - 1.9840874e-4f) * s + 8.333331e-3f) * s - 0.16666667f;
    const Vec even = (((-2.6051615e-7f * s + 2.4760495e-5f) * s - 1.3888378e-3f) * s + 4.1666638e-2f) * s - 0.5f;
    const Bits sign = Bits(shifted) << 31;
    return {Vec(Bits(even * s + 1) ^ sign), Vec(Bits(odd * s * x + x) ^ sign)};
}
