// Kets of any length read as unit kets, and the gradient of that.
#pragma once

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

// Where no square of a float vanishes or overflows, but slowly.
inline double wide_norm_of(const float* x, Index floats) {
    double squares = 0;
    for (Index i = 0; i < floats; ++i) squares += double(x[i]) * x[i];
    return std::sqrt(squares);
}

// Zero for padding and below the smallest normal number; NaN for what float32 cannot hold.
inline float norm_of(const float* x, Index floats) {
    double squares = 0;
    for (Index i = 0; i < floats; i += 2048) squares += scaled_dot(x + i, 1, x + i, std::min<Index>(2048, floats - i));
    if (squares > 1e-25 && squares < 1e37) return float(std::sqrt(squares));
    if (squares == 0 && all_zero(x, floats)) return 0;
    const double norm = wide_norm_of(x, floats);
    return norm < FLT_MIN ? 0 : norm > FLT_MAX ? NAN : float(norm);
}

// A row of a learned matrix, and the factor of its gradient. qlayers/ops/embedding/damp_short_rows.py defines both.
struct DampedRow {
    const float* values;
    float damping;
};

// The values are the row itself, or a lengthened copy in `spare`.
inline DampedRow damped(const float* x, Index floats, float shortest, float* spare) {
    constexpr float LENGTH_FLOOR = 1e-20f;
    const float norm = shortest == 0 ? 0 : norm_of(x, floats);
    if (!(norm < shortest) || (norm == 0 && all_zero(x, floats))) return {x, 1};
    if (norm >= LENGTH_FLOOR) return {x, norm / shortest};
    const double factor = LENGTH_FLOOR / wide_norm_of(x, floats);
    for (Index i = 0; i < floats; ++i) spare[i] = float(x[i] * factor);
    return {spare, LENGTH_FLOOR / shortest};
}

INLINE float inverse_of(float norm) { return norm == 0 ? 0 : 1 / norm; }

// A ket of norm zero is never read, so NaN under a mask goes nowhere.
struct Kets {
    const float* data;
    float* norms;
    Index dim;
    bool real = false;  // and then so are their gradients
    float im_sign = 1;

    Index floats() const { return real ? dim : 2 * dim; }
    Field field() const { return real ? Field::real : Field::complex; }
    const float* row(Index index) const { return data + index * floats(); }
    Kets from(Index index) const { return {row(index), norms + index, dim, real, im_sign}; }
    Kets conjugate() const { return {data, norms, dim, real, -im_sign}; }

    // The entries of a ket from i on, as they lie.
    INLINE Complex at(Index index, Index i) const {
        return real ? Complex{load(row(index) + i, dim - i), Vec{}} : load_complex(row(index) + 2 * i, dim - i);
    }

    // Stores entries from i on in rows that are laid out like the kets.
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

    // W short kets share the sum across lanes and the root, which would cost each more than its squares.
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
        unsigned unusual = lanes_of(~((totals > 1e-25f) & (totals < 1e37f)));
        for (int lane = 0; mask && lane < W; ++lane) unusual |= unsigned(!mask[first + lane]) << lane;
        for (; unusual; unusual &= unusual - 1) {
            const Index i = first + __builtin_ctz(unusual);
            norms[i] = mask && !mask[i] ? 0 : norm_of(row(i), length);
        }
    }

    // A reader of unit kets, for a product over their own field.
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

    // Turns y, the gradient of a unit ket, into that of the ket itself. `along` is dot(index, y).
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

// The tokens that count, in their order. Products run over these alone, so padding costs them nothing.
class Live {
  public:
    template <class Counts>
    Live(Index tokens, const Counts& counts) : tokens_(tokens) {
        for (Index token = 0; token < tokens; ++token) tokens_[count] = token, count += counts(token);
    }
    Live(const Kets& kets, Index tokens) : Live(tokens, [&](Index token) { return kets.norms[token] != 0; }) {}

    Index operator[](Index line) const { return tokens_[line]; }

    // A reader or writer of tokens, as one of the lines of a product.
    template <class Rows>
    auto only(const Rows& rows) const {
        return [this, rows](Index line, auto... rest) { rows(tokens_[line], rest...); };
    }

    // Writes a product's lines as the rows of these tokens, laid out like the kets.
    auto into(float* rows, const Kets& like) const {
        return only([=](Index token, auto... rest) {
            like.real ? IntoRealRows{rows, like.dim}(token, rest...) : IntoComplexRows{rows, like.dim}(token, rest...);
        });
    }

    Index count = 0;

  private:
    Scratch<Index> tokens_;
};
