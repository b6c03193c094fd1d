// Vectors of W doubles. In the namespace of the operation that includes this, they hide those of simd.h.

using Real = double;
constexpr int W = QLAYERS_WIDTH / 2;
using Vec = double __attribute__((vector_size(8 * W)));

struct Complex {
    Vec re, im;
};

INLINE Complex operator+(Complex x, Complex y) { return {x.re + y.re, x.im + y.im}; }
INLINE Index padded(Index count) { return round_up(count, W); }

typedef double Unaligned __attribute__((vector_size(8 * W), aligned(8)));
INLINE Vec load(const double* source) { return *reinterpret_cast<const Unaligned*>(source); }
INLINE void store(double* target, Vec value) { *reinterpret_cast<Unaligned*>(target) = value; }
INLINE void add_to(double* target, Vec value) { store(target, load(target) + value); }

// Bits move as pairs of floats.
INLINE Vec load(const double* source, Index count) {
    if (count >= W) return load(source);
    if constexpr (W == 2) return Vec{count > 0 ? source[0] : 0};
    else return Vec(load_few(reinterpret_cast<const float*>(source), 2 * count));
}
INLINE void store(double* target, Vec value, Index count) {
    if (count >= W) store(target, value);
    else if constexpr (W > 2) store_few(reinterpret_cast<float*>(target), QLAYERS_LEVEL::Vec(value), 2 * count);
    else if (count > 0) *target = value[0];
}

template <class Pattern, int... Lane>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pattern::from(Lane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Pattern::from(Lane)...});
#endif
}
template <int Half>
struct Zip {
    static constexpr int from(int lane) { return Half * W / 2 + lane / 2 + lane % 2 * W; }
};
constexpr std::make_integer_sequence<int, W> LANES{};

INLINE double sum(Vec x) {
    double total = 0;
#pragma GCC unroll 8
    for (int i = 0; i < W; ++i) total += x[i];
    return total;
}

// Complex numbers lie in memory in single precision.
INLINE Complex load_complex(const float* source, Index count) {
    const auto pairs = QLAYERS_LEVEL::load(source, 2 * count);
    Complex result;
#pragma GCC unroll 8
    for (int i = 0; i < W; ++i) result.re[i] = pairs[2 * i], result.im[i] = pairs[2 * i + 1];
    return result;
}

INLINE void store_complex(float* target, Complex value, Index count) {
    QLAYERS_LEVEL::Vec pairs;
#pragma GCC unroll 8
    for (int i = 0; i < W; ++i) pairs[2 * i] = float(value.re[i]), pairs[2 * i + 1] = float(value.im[i]);
    QLAYERS_LEVEL::store(target, pairs, 2 * count);
}

INLINE void transpose(Vec (&rows)[W]) {
#pragma GCC unroll 3
    for (int round = 1; round < W; round *= 2) {
        Vec zipped[W];
#pragma GCC unroll 4
        for (int i = 0; i < W / 2; ++i) {
            zipped[2 * i] = shuffle<Zip<0>>(rows[i], rows[i + W / 2], LANES);
            zipped[2 * i + 1] = shuffle<Zip<1>>(rows[i], rows[i + W / 2], LANES);
        }
#pragma GCC unroll 8
        for (int i = 0; i < W; ++i) rows[i] = zipped[i];
    }
}

INLINE void fill_zero(double* target, Index count) {
    if (count > 0) std::memset(target, 0, count * sizeof(double));
}
