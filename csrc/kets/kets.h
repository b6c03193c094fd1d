// `Kets`, which reads kets of any length as unit kets and backpropagates through that, and the norms that it needs.
#pragma once

#include "gemm/blocked.h"

inline float scaled_dot(const float* x, float scale, const float* y, Index floats) {
    Vec even = {}, odd = {};
    Index i = 0;
    for (; i + 2 * W <= floats; i += 2 * W) {
        even += load(x + i) * scale * load(y + i);
        odd += load(x + i + W) * scale * load(y + i + W);
    }
    for (; i < floats; i += W) even += load(x + i, floats - i) * scale * load(y + i, floats - i);
    return sum(even + odd);
}

inline void scale_floats(const float* source, float factor, Index floats, float* target) {
    for (Index i = 0; i < floats; i += W) store(target + i, load(source + i, floats - i) * factor, floats - i);
}

inline bool all_zero(const float* x, Index floats) {
    Bits any = {};
    for (Index i = 0; i < floats; i += W) any |= Bits(load(x + i, floats - i));
    return !any_above(__builtin_convertvector(Mask(any & 0x7fffffffu), Vec), 0);
}

// A slow norm in double precision, in which no square of a float underflows or overflows.
inline double wide_norm_of(const float* x, Index floats) {
    double squares = 0;
    for (Index i = 0; i < floats; ++i) squares += double(x[i]) * x[i];
    return std::sqrt(squares);
}

// The Euclidean norm. It is zero below the smallest normal float, and NaN above the largest float.
inline float norm_of(const float* x, Index floats) {
    double squares = 0;
    for (Index i = 0; i < floats; i += 2048) squares += scaled_dot(x + i, 1, x + i, std::min<Index>(2048, floats - i));
    if (squares > 1e-25 && squares < 1e37) return float(std::sqrt(squares));
    if (squares == 0 && all_zero(x, floats)) return 0;
    const double norm = wide_norm_of(x, floats);
    return norm < FLT_MIN ? 0 : norm > FLT_MAX ? NAN : float(norm);
}

// A row of a learned matrix, and the factor that scales its gradient. qlayers/ops/embedding/damp_short_rows.py defines
// both.
struct DampedRow {
    const float* values;
    float damping;
};

// The values are the row itself or, if it is tiny, a scaled-up copy in `scratch`.
inline DampedRow damped(const float* x, Index floats, float shortest, float* scratch) {
    constexpr float LENGTH_FLOOR = 1e-20f;
    const float norm = shortest == 0 ? 0 : norm_of(x, floats);
    if (!(norm < shortest) || (norm == 0 && all_zero(x, floats))) return {x, 1};
    if (norm >= LENGTH_FLOOR) return {x, norm / shortest};
    const double factor = LENGTH_FLOOR / wide_norm_of(x, floats);
    for (Index i = 0; i < floats; ++i) scratch[i] = float(x[i] * factor);
    return {scratch, LENGTH_FLOOR / shortest};
}

INLINE float inverse_of(float norm) { return norm == 0 ? 0 : 1 / norm; }
INLINE Vec inverse_of(Vec norms) { return norms == 0 ? Vec{} : 1 / norms; }

// Whether a float32 sum of squares is safe from underflow and overflow. Other lanes need `norm_of`.
INLINE Mask is_accurate(Vec squares) { return (squares > 1e-25f) & (squares < 1e37f); }

// Rows of real or complex numbers with their norms. A ket of norm zero is padding and is never read, so a NaN under a
// mask does not spread.
struct Kets {
    const float* data;
    float* norms;
    Index dim;
    bool real = false;  // if so, their gradients are real too
    float im_sign = 1;  // -1 reads their conjugates

    Index floats() const { return real ? dim : 2 * dim; }
    Field field() const { return real ? Field::real : Field::complex; }
    const float* row(Index index) const { return data + index * floats(); }
    Kets from(Index index) const { return {row(index), norms + index, dim, real, im_sign}; }
    Kets conjugate() const { return {data, norms, dim, real, -im_sign}; }

    // Loads one vector of a ket, from entry i on, without normalising it.
    INLINE Complex at(Index index, Index i) const {
        return real ? Complex{load(row(index) + i, dim - i), Vec{}} : load_complex(row(index) + 2 * i, dim - i);
    }

    // Stores one vector, from entry i on, in an array that has the layout of the kets.
    INLINE void put(float* rows, Index index, Index i, Complex value) const {
        float* const target = rows + index * floats();
        real ? store(target + i, value.re, dim - i) : store_complex(target + 2 * i, value, dim - i);
    }

    void find_norms(int threads, Index count, const bool* mask = nullptr) const {
        parallel_ranges(threads, count, floats(), [&](Index begin, Index end, int) {
            Index i = begin;
            for (; floats() <= 16 * W && i + W <= end; i += W) find_norms_in_lanes(i, mask);
            for (; i < end; ++i) norms[i] = mask && !mask[i] ? 0 : norm_of(row(i), floats());
        });
    }

    // Takes W short kets at once, since the horizontal sum and the root would otherwise cost more than the squares.
    INLINE void find_norms_in_lanes(Index first, const bool* mask) const {
        const Index length = floats();
        Vec squares[W] = {};
        for (Index i = 0; i < length; i += W) {
#pragma GCC unroll 16
            for (int lane = 0; lane < W; ++lane) {
                const Vec entries = load(row(first + lane) + i, length - i);
                squares[lane] += entries * entries;
            }
        }
        sum_each<W>(squares);
        const Vec totals = squares[0];
        store(norms + first, square_root(totals));
        unsigned unusual = lanes_of(~is_accurate(totals));
        for (int lane = 0; mask && lane < W; ++lane) unusual |= unsigned(!mask[first + lane]) << lane;
        for (; unusual; unusual &= unusual - 1) {
            const Index i = first + __builtin_ctz(unusual);
            norms[i] = mask && !mask[i] ? 0 : norm_of(row(i), length);
        }
    }

    // A `Reader` of the unit kets, for a `Gemm` over field().
    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        const float inverse = inverse_of(norms[line]);
        if (inverse == 0) return fill_zero(re, padded(count)), fill_zero(im, padded(count));
        if (real) return RealRows{data, dim, inverse}(line, first, count, re, im);
        ComplexRows{data, dim, inverse, im_sign * inverse}(line, first, count, re, im);
    }

    // Re <unit ket, other>.
    float dot(Index index, const float* other) const {
        return norms[index] == 0 ? 0 : scaled_dot(row(index), 1 / norms[index], other, floats());
    }

    // Turns y, the gradient of a unit ket, into that of the ket itself, times `coefficient`. `along` is dot(index, y).
    void pull_back(Index index, float* y, float along, float coefficient, float norm_gradient) const {
        const Index floats = this->floats();
        if (norms[index] == 0) return fill_zero(y, floats);
        const float inverse = 1 / norms[index], *const x = row(index);
        for (Index i = 0; i < floats; i += W) {
            const Vec unit = load(x + i, floats - i) * inverse, across = load(y + i, floats - i) - along * unit;
            store(y + i, across * coefficient * inverse + norm_gradient * unit, floats - i);
        }
    }

    void pull_back_all(int threads, Index count, float* gradient) const {
        parallel_ranges(threads, count, 4 * dim, [&](Index begin, Index end, int) {
            for (Index i = begin; i < end; ++i)
                pull_back(i, gradient + i * floats(), dot(i, gradient + i * floats()), 1, 0);
        });
    }
};

// The kets in the operand of this name, which may be real or complex.
inline Kets kets_of(const Call& call, const char* name, float* norms, Index dim) {
    return {call.operand(name), norms, dim, call.dtype(name) == Dtype::float32};
}

// The indices of the tokens that are not padding, in order. Products run over these alone, so padding is free.
class LiveTokens {
  public:
    template <class IsLive>
    LiveTokens(Index tokens, const IsLive& is_live) : tokens_(tokens) {
        for (Index token = 0; token < tokens; ++token) tokens_[count] = token, count += is_live(token);
    }
    LiveTokens(const Kets& kets, Index tokens)
        : LiveTokens(tokens, [&](Index token) { return kets.norms[token] != 0; }) {}

    Index operator[](Index line) const { return tokens_[line]; }

    // Adapts a reader or writer of all tokens to a product whose lines are the live ones.
    template <class Rows>
    auto only(const Rows& rows) const {
        return [this, rows](Index line, auto... rest) { rows(tokens_[line], rest...); };
    }

    // A `Writer` that stores each line in its token's row of an array that has the layout of the kets.
    auto into(float* rows, const Kets& like) const {
        return only([=](Index token, auto... rest) {
            like.real ? IntoRealRows{rows, like.dim}(token, rest...) : IntoComplexRows{rows, like.dim}(token, rest...);
        });
    }

    Index count = 0;

  private:
    Scratch<Index> tokens_;
};
