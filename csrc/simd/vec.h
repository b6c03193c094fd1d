// Vectors of W floats. A `count` is the number of valid elements from the pointer on; it may exceed W.

constexpr int W = QLAYERS_WIDTH;
using Vec = float __attribute__((vector_size(4 * W)));
using Bits = std::uint32_t __attribute__((vector_size(4 * W)));
using Mask = std::int32_t __attribute__((vector_size(4 * W)));
using Halves = std::uint16_t __attribute__((vector_size(2 * W)));
using Bytes = std::int8_t __attribute__((vector_size(W)));

struct Complex {
    Vec re, im;
};

#define INLINE inline __attribute__((always_inline))

INLINE Complex operator+(Complex x, Complex y) { return {x.re + y.re, x.im + y.im}; }
INLINE Complex operator*(Complex x, Complex y) { return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re}; }
INLINE Complex operator*(Complex x, float y) { return {x.re * y, x.im * y}; }
INLINE Complex conjugate(Complex x) { return {x.re, -x.im}; }

// Part by part, since GCC may copy a whole struct through the stack in halves.
INLINE Complex get(const Complex* source) { return {source->re, source->im}; }
INLINE void put(Complex* target, Complex value) { target->re = value.re, target->im = value.im; }

INLINE Index padded(Index count) { return round_up(count, W); }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec absolute(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }
INLINE Bits select(Mask mask, Bits yes, Bits no) { return (Bits(mask) & yes) | (~Bits(mask) & no); }

// Not memcpy, whose stores could change any variable and so would keep pointers out of registers.
typedef float Unaligned __attribute__((vector_size(4 * W), aligned(4)));
INLINE Vec load(const float* source) { return *reinterpret_cast<const Unaligned*>(source); }
INLINE void store(float* target, Vec value) { *reinterpret_cast<Unaligned*>(target) = value; }
INLINE void add_to(float* target, Vec value) { store(target, load(target) + value); }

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
INLINE void store_few(float* target, Vec value, Index count) { _mm256_maskstore_ps(target, first_lanes(count), value); }
INLINE bool any_above(Vec x, float limit) { return _mm256_movemask_ps(Vec(x > limit)); }
INLINE unsigned lanes_of(Mask mask) { return _mm256_movemask_ps(Vec(mask)); }
#else
INLINE Vec load_few(const float* source, Index count) {
    return Vec{count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
}
INLINE void store_few(float* target, Vec value, Index count) {
    if (count > 0) target[0] = value[0];
    if (count > 1) target[1] = value[1];
    if (count > 2) target[2] = value[2];
}
INLINE bool any_above(Vec x, float limit) {
    const Mask above = x > limit;
    return above[0] | above[1] | above[2] | above[3];
}
INLINE unsigned lanes_of(Mask mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }
#endif

// Lanes past the count load as zero and are not stored.
INLINE Vec load(const float* source, Index count) { return count >= W ? load(source) : load_few(source, count); }
INLINE void store(float* target, Vec value, Index count) {
    count >= W ? store(target, value) : store_few(target, value, count);
}

// Lane i of the result is lane Pattern::from(i) of a followed by b.
template <class Pattern, int... Lane>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pattern::from(Lane)...);
#else
    return __builtin_shuffle(a, b, Mask{Pattern::from(Lane)...});
#endif
}
template <class Pattern>
INLINE Vec shuffle(Vec a, Vec b) {
    return shuffle<Pattern>(a, b, std::make_integer_sequence<int, W>{});
}
template <int Half>
struct Zip {
    static constexpr int from(int lane) { return Half * W / 2 + lane / 2 + lane % 2 * W; }
};
template <int Parity>
struct Unzip {
    static constexpr int from(int lane) { return 2 * lane + Parity; }
};
template <int Distance>
struct Swap {
    static constexpr int from(int lane) { return lane ^ Distance; }
};

template <int Distance = W / 2>
INLINE float sum(Vec x) {
    if constexpr (Distance == 0) return x[0];
    else return sum<Distance / 2>(x + shuffle<Swap<Distance>>(x, x));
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

// `Zip` within each four lanes, and `Zip` of whole fours. Either is one instruction, where `Zip` may take three.
template <int Half>
struct ZipInFours {
    static constexpr int from(int lane) { return lane / 4 * 4 + Half * 2 + lane % 4 / 2 + lane % 2 * W; }
};
template <int Half>
struct ZipFours {
    static constexpr int from(int lane) { return Half * W / 2 + lane / 8 * 4 + lane % 4 + lane / 4 % 2 * W; }
};

// First each square of four by four is transposed in its place, and then the squares change places.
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

// An empty tensor has no address, which the C library's copies do not allow.
INLINE void copy_bytes(void* target, const void* source, Index count) {
    if (count > 0) std::memmove(target, source, count);
}

INLINE void fill_zero(float* target, Index count) {
    if (count > 0) std::memset(target, 0, count * sizeof(float));
}

__attribute__((noinline)) inline Complex rotation_of_large(Vec angle) {
    Complex result;
    for (int i = 0; i < W; ++i) result.re[i] = std::cos(angle[i]), result.im[i] = std::sin(angle[i]);
    return result;
}

// exp(i angle), to about 1e-7.
INLINE Complex rotation(Vec angle) {
    // Up to here, whole half turns times the short pieces of pi below are exact.
    if (__builtin_expect(any_above(absolute(angle), 12000), 0)) return rotation_of_large(angle);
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
