// Measures products of many small kets with products of as many vectors: Π_s |<unit(v_s)|unit(x_s)>|².
//
// The formula is symmetric in kets and vectors. Both are held in blocks of WD, one in each lane. A tile pairs a block
// of the more numerous side with each lane of a block of the other. All arithmetic is in double precision.
#pragma once

#include "binding/pass.h"

using Words = std::uint64_t __attribute__((vector_size(8 * WD)));
using Integers = std::int64_t __attribute__((vector_size(8 * WD)));

// A product held as mantissa * 2^exponent, so that it neither underflows nor overflows. Zero and NaN are preserved.
struct LongProduct {
    Doubles mantissa = Doubles{} + 1;
    Integers exponent = {};

    // Brings the magnitude of the mantissa into [1, 2).
    INLINE void normalise() {
        const Words bits = Words(mantissa) & (0x7ffull << 52);
        mantissa *= Doubles((0x7feull << 52) - bits), exponent += Integers(bits >> 52) - 1023;
    }

    // These two need a normalised product that is not negative. Below 2^-700 no gradient reaches float32's range.
    INLINE Doubles value() const {
        const Integers power = exponent < -700 ? Integers{} - 1023 : exponent > 700 ? Integers{} + 700 : exponent;
        return mantissa * Doubles(Words(power + 1023) << 52);
    }
    INLINE Doubles logarithm() const {
        const auto halved = mantissa > M_SQRT2;
        const Doubles m = halved ? 0.5 * mantissa : mantissa, s = (m - 1) / (m + 1), t = s * s;
        const Doubles series =
            (((((t * (1. / 13) + 1. / 11) * t + 1. / 9) * t + 1. / 7) * t + 1. / 5) * t + 1. / 3) * t + 1;
        const Doubles found = __builtin_convertvector(exponent - Integers(halved), Doubles) * M_LN2 + 2 * s * series;
        return mantissa == 0 ? Doubles{} - double(INFINITY) : found;
    }
};

// The kets or the vectors.
template <bool kComplex>
struct Side {
    using Scalar = Number<Doubles, kComplex>;
    static constexpr int PARTS = kComplex ? 2 : 1;

    const float* data;
    float* gradient;
    Index count, step;  // `step` is the stride of this side's axis in the result
    Index sites, dim;

    Index blocks() const { return ceil_div(count, WD); }
    Index height(Index block) const { return std::min<Index>(WD, count - block * WD); }
    // The number of Scalars that a block of `run` sites needs.
    Index room(Index run) const { return round_up(run * dim, WD); }

    INLINE Doubles squared_norm(const Scalar* site) const {
        Doubles squares = {};
        for (Index i = 0; i < dim; ++i) squares += squared_modulus(site[i]);
        return squares;
    }

    // Loads a run of sites into lanes. A site below the smallest normal float becomes zero, as do unused lanes.
    void read(Index block, Index first, Index run, Scalar* lanes) const {
        const Index floats = run * dim * PARTS, pitch = sites * dim * PARTS, rows = height(block);
        const float* const source = data + block * WD * pitch + first * dim * PARTS;
        for (Index at = 0; at < floats; at += WD) {
            Doubles square[WD];
#pragma GCC unroll 8
            for (int i = 0; i < WD; ++i)
                square[i] = i < rows ? load_numbers<false, double>(source + i * pitch + at, floats - at).re : Doubles{};
            transpose(square);
#pragma GCC unroll 8
            for (int i = 0; i < WD; ++i) (&lanes->re)[at + i] = square[i];
        }
        for (Scalar* site = lanes; site < lanes + run * dim; site += dim) {
            const auto zero = squared_norm(site) < double(FLT_MIN) * FLT_MIN;
            for (Index i = 0; i < dim; ++i) site[i] = where(zero, Scalar{}, site[i]);
        }
    }

    // The product of `scale` times each site's squared norm, over the sites that are not zero.
    LongProduct norms(const Scalar* lanes, double scale) const {
        LongProduct product;
        for (Index site = 0; site < sites; ++site) {
            const Doubles squares = squared_norm(lanes + site * dim);
            product.mantissa *= squares == 0 ? Doubles{} + 1 : squares * scale, product.normalise();
        }
        return product;
    }

    // Stores the gradient of a run of sites. `grads` holds the part that comes through the amplitudes.
    void write(Index block, Index first, Index run, const Scalar* lanes, Scalar* grads) const {
        for (Index at = 0; at < run * dim; at += dim) {
            Doubles along = {};
            for (Index i = at; i < at + dim; ++i) along += real_dot(lanes[i], grads[i]);
            const Doubles squares = squared_norm(lanes + at), share = squares == 0 ? Doubles{} : along / squares;
            for (Index i = at; i < at + dim; ++i) grads[i] = grads[i] - lanes[i] * share;
        }
        const Index floats = run * dim * PARTS, pitch = sites * dim * PARTS, rows = height(block);
        float* const target = gradient + block * WD * pitch + first * dim * PARTS;
        for (Index at = 0; at < floats; at += WD) {
            Doubles square[WD];
#pragma GCC unroll 8
            for (int i = 0; i < WD; ++i) square[i] = (&grads->re)[at + i];
            transpose(square);
#pragma GCC unroll 8
            for (int i = 0; i < WD; ++i)
                if (i < rows) store_numbers(target + i * pitch + at, Number<Doubles, false>{square[i]}, floats - at);
        }
    }
};

// `kDim` is the dimension of a site, or zero if that is known only at run time.
template <bool kComplex, int kDim>
struct Sites : Pass {
    using Scalar = Number<Doubles, kComplex>;

    const Index operators = call.size("operators"), sites = call.size("sites"), given_dim = call.size("dim");
    const Side<kComplex> kets = {call.operand("kets"), call.gradient("kets"), batch, operators, sites, given_dim};
    const Side<kComplex> vectors = {call.operand("vectors"), call.gradient("vectors"), operators, 1, sites, given_dim};
    const Side<kComplex> many = batch >= operators ? kets : vectors, few = batch >= operators ? vectors : kets;
    double* const factors = call.buffer<double>("factors");

    using Pass::Pass;

    INLINE Index dim() const { return kDim ? kDim : given_dim; }

    // Runs body(row, lane, place in the result) over a tile.
    template <class Body>
    INLINE void for_each_pair(Index block, Index other, const Body& body) const {
        for (Index row = 0; row < few.height(other); ++row)
            for (Index lane = 0; lane < many.height(block); ++lane)
                body(row, lane, (block * WD + lane) * many.step + (other * WD + row) * few.step);
    }

    static INLINE Scalar lane_of(const Scalar& numbers, int lane) {
        const double* const parts = reinterpret_cast<const double*>(&numbers) + lane;
        if constexpr (kComplex) return {parts[0] - Doubles{}, parts[WD] - Doubles{}};
        else return {parts[0] - Doubles{}};
    }

    // <y|x> of one site, for each lane of y. Each term is rounded separately, so that opposite terms cancel exactly.
    INLINE void find_amplitudes(const Scalar* x, const Scalar* y, Scalar (&amplitudes)[WD]) const {
#pragma GCC unroll 8
        for (int row = 0; row < WD; ++row) amplitudes[row] = dim() ? x[0] * conjugate(lane_of(y[0], row)) : Scalar{};
        for (Index i = 1; i < dim(); ++i) {
#pragma GCC unroll 8
            for (int row = 0; row < WD; ++row) amplitudes[row] = amplitudes[row] + x[i] * conjugate(lane_of(y[i], row));
        }
    }

    // The product of the squared amplitudes.
    INLINE void multiply_sites(const Scalar* x, const Scalar* y, LongProduct (&products)[WD]) const {
        constexpr Index RUN = kComplex ? 1 : 3;  // this many factors cannot leave the range of a double
        for (Index first = 0; first < sites; first += RUN) {
#pragma GCC unroll 3
            for (Index site = first; site < first + RUN; ++site) {
                if (site >= sites) break;
                Scalar amplitudes[WD];
                find_amplitudes(x + site * dim(), y + site * dim(), amplitudes);
#pragma GCC unroll 8
                for (int row = 0; row < WD; ++row)
                    products[row].mantissa *= kComplex ? squared_modulus(amplitudes[row]) : amplitudes[row].re;
            }
#pragma GCC unroll 8
            for (LongProduct& product : products) product.normalise();
        }
#pragma GCC unroll 8
        for (LongProduct& product : products)
            if (!kComplex) product.mantissa *= product.mantissa, product.exponent *= 2;
    }

    void forward() const {
        if (!batch || !operators) return;
        const bool log = call.size("log"), scaled = call.size("scaled");
        float* const result = call.buffer("result");
        const Index room = many.room(sites), floats = 4 * WD * room;
        const Scratch<Scalar> others(few.blocks() * room);
        const Scratch<LongProduct> other_norms(few.blocks());
        parallel_ranges(threads, few.blocks(), floats, [&](Index begin, Index end, int) {
            for (Index other = begin; other < end; ++other) {
                few.read(other, 0, sites, others + other * room);
                other_norms[other] = few.norms(others + other * room, scaled ? 1.0 / dim() : 1);
            }
        });
        parallel_ranges(
            threads, many.blocks(), (floats + 16 * WD * WD) * (1 + few.blocks()), [&](Index begin, Index end, int) {
                const Scratch<Scalar> lanes(room);
                for (Index block = begin; block < end; ++block) {
                    many.read(block, 0, sites, lanes);
                    const LongProduct norms = many.norms(lanes, 1);
                    for (Index other = 0; other < few.blocks(); ++other) {
                        LongProduct products[WD];
                        multiply_sites(lanes, others + other * room, products);
                        Doubles values[WD], kept[WD];
#pragma GCC unroll 8
                        for (int row = 0; row < WD; ++row) {
                            LongProduct& product = products[row];
                            product.mantissa /= norms.mantissa * other_norms[other].mantissa[row];
                            product.exponent -= norms.exponent + other_norms[other].exponent[row];
                            product.normalise();
                            values[row] = log ? product.logarithm() : product.value();
                            kept[row] = !log ? values[row] : product.mantissa == 0 ? Doubles{} : Doubles{} + 1;
                            if (log && !scaled) values[row] = values[row] > 0 ? Doubles{} : values[row];
                        }
                        for_each_pair(block, other, [&](Index row, Index lane, Index at) {
                            result[at] = float(values[row][lane]);
                            if (factors) factors[at] = kept[row][lane];
                        });
                    }
                }
            });
    }

    // Adds one site of a tile to the gradients. The gradient of an amplitude a is `gains` a / |a|².
    INLINE void pull_back(const Scalar* x, const Scalar* y, const Doubles* gains, Scalar* of_x, Scalar* of_y) const {
        Scalar grads[WD];
        find_amplitudes(x, y, grads);
#pragma GCC unroll 8
        for (int row = 0; row < WD; ++row) {
            const Scalar a = grads[row];
            if constexpr (kComplex) grads[row] = a * (gains[row] / squared_modulus(a));
            else grads[row].re = gains[row] / a.re;
            grads[row] = where(gains[row] == 0, Scalar{}, grads[row]);
        }
        if (many.gradient) add_products(grads, y, of_x);
        if (!few.gradient) return;
        Doubles re[WD];
        [[maybe_unused]] Doubles im[WD];
#pragma GCC unroll 8
        for (int row = 0; row < WD; ++row) {
            re[row] = grads[row].re;
            if constexpr (kComplex) im[row] = -grads[row].im;
        }
        transpose(re);
        if constexpr (kComplex) transpose(im);
#pragma GCC unroll 8
        for (int row = 0; row < WD; ++row) {
            grads[row].re = re[row];
            if constexpr (kComplex) grads[row].im = im[row];
        }
        add_products(grads, x, of_y);
    }

    INLINE void add_products(const Scalar (&grads)[WD], const Scalar* site, Scalar* totals) const {
        for (Index i = 0; i < dim(); ++i) {
            Scalar total = totals[i];
#pragma GCC unroll 8
            for (int row = 0; row < WD; ++row) add_product(total, grads[row], lane_of(site[i], row));
            totals[i] = total;
        }
    }

    // The threads divide the sites among them, so no sum is split between threads.
    void backward() const {
        const float* const upstream = call.upstream("result");
        const Index tiles = many.blocks() * few.blocks();
        const Scratch<Doubles> gains(tiles * WD);
        parallel_ranges(threads, tiles, 4 * WD * WD, [&](Index begin, Index end, int) {
            for (Index tile = begin; tile < end; ++tile) {
                Doubles* const own = gains + tile * WD;
                std::fill_n(own, WD, Doubles{});
                for_each_pair(tile / few.blocks(), tile % few.blocks(), [&](Index row, Index lane, Index at) {
                    own[row][lane] = factors[at] == 0 ? 0 : 2 * factors[at] * upstream[at];  // 0 * NaN is NaN
                });
            }
        });
        const Index most = ceil_div(32, std::max<Index>(1, dim()));  // sites at a time
        const Index room = many.room(most), floats = (tiles + many.blocks()) * 4 * WD * WD * (2 + dim());
        parallel_ranges(threads, sites, floats, [&](Index begin, Index end, int) {
            const Scratch<Scalar> memory(2 * (1 + few.blocks()) * room);
            Scalar *const x = memory, *const of_x = x + room, *const y = of_x + room,
                          *const of_y = y + few.blocks() * room;
            for (Index first = begin; first < end; first += most) {
                const Index run = std::min(most, end - first);
                for (Index other = 0; other < few.blocks(); ++other) few.read(other, first, run, y + other * room);
                std::fill_n(of_y, few.blocks() * room, Scalar{});
                for (Index block = 0; block < many.blocks(); ++block) {
                    many.read(block, first, run, x);
                    std::fill_n(of_x, room, Scalar{});
                    for (Index other = 0; other < few.blocks(); ++other) {
                        const Doubles* const own = gains + (block * few.blocks() + other) * WD;
                        for (Index at = 0; at < run * dim(); at += dim())
                            pull_back(x + at, y + other * room + at, own, of_x + at, of_y + other * room + at);
                    }
                    if (many.gradient) many.write(block, first, run, x, of_x);
                }
                for (Index other = 0; few.gradient && other < few.blocks(); ++other)
                    few.write(other, first, run, y + other * room, of_y + other * room);
            }
        });
    }
};

template <bool kComplex, int kDim>
void run_pass(const Call& call) {
    const Sites<kComplex, kDim> all(call);
    call.backward ? all.backward() : all.forward();
}

// Qubits get their own instantiation, since the loop over a site would cost more than its arithmetic.
inline void forward(const Call& call) {
    const bool qubits = call.size("dim") == 2;
    if (call.is_complex("kets")) qubits ? run_pass<true, 2>(call) : run_pass<true, 0>(call);
    else qubits ? run_pass<false, 2>(call) : run_pass<false, 0>(call);
}

inline void backward(const Call& call) { forward(call); }
