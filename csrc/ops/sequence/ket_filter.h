// `hmm_filter` for a pure state and one operator for each symbol, so that the state stays a ket.
//
// The operators are read in place in single precision, and all arithmetic is real and in double precision. A complex
// ket is a row of interleaved parts. Its product with a row of K is two dot products, with (re, -im) and with (im, re).
// The backward pass sums rows times real parts and rows times imaginary parts, and combines them at the end.
#pragma once

#include "pool/segments.h"
#include "sequence/symbols.h"

INLINE Doubles swapped(Doubles pairs) { return shuffle<Swap<1>>(pairs, pairs); }
INLINE Doubles conjugated(Doubles pairs) {
    Doubles signs;
#pragma GCC unroll 8
    for (int i = 0; i < WD; ++i) signs[i] = i % 2 ? -1 : 1;
    return pairs * signs;
}

template <bool kComplex>
struct KetFilter : Outcomes {
    static constexpr int PARTS = kComplex ? 2 : 1;

    const Index width = PARTS * dim, pitch = round_up(width, 2 * WD);
    const float* const kraus = call.operand("kraus");
    double *const kets = call.buffer<double>("kets"), *const last = call.buffer<double>("last");
    double* const inverses = call.buffer<double>("inverses");
    double* const start_inverses = call.buffer<double>("start_inverses");

    explicit KetFilter(const Call& call) : Outcomes(call, call.size("symbols"), call.operand<Index>("outcomes")) {}

    const float* matrix(Index symbol) const { return kraus + symbol * dim * width; }
    void copy(const double* source, double* target) const { copy_bytes(target, source, width * sizeof(double)); }

    // `x` must be padded with zeros to whole vectors, as the rows in scratch memory are.
    double dot(const double* x, const double* y) const {
        Doubles total = {};
        for (Index j = 0; j < width; j += WD) total += load(x + j) * load(y + j, width - j);
        return sum(total);
    }

    // Runs body(j, read) for each vector of a row, where read(row) loads that vector from a row of floats.
    template <class Body>
    INLINE void for_each_vector(const Body& body) const {
        const Index end = width;
        Index j = 0;
        for (; j + WD <= end; j += WD)
            body(j, [=](const float* row) { return load_numbers<false, double>(row + j, WD).re; });
        if (j < end) body(j, [=](const float* row) { return load_numbers<false, double>(row + j, end - j).re; });
    }

    // Combines the sums with the real and with the imaginary parts of g into Σ conj(row) g.
    static INLINE Doubles joined(Doubles with_re, Doubles with_im) {
        return kComplex ? conjugated(with_re) + swapped(with_im) : with_re;
    }

    // image = K ket.
    void apply(const float* matrix, const double* ket, double* image) const {
        constexpr int HEIGHT = 2 * WD / PARTS;
        for (Index top = 0; top < dim; top += HEIGHT) {
            const float* rows[HEIGHT];
            Doubles sums[2 * WD] = {};
#pragma GCC unroll 16
            for (int i = 0; i < HEIGHT; ++i) rows[i] = matrix + std::min(top + i, dim - 1) * width;
            for_each_vector([&](Index j, const auto& read) __attribute__((always_inline)) {
                const Doubles entries = load(ket + j), first = kComplex ? conjugated(entries) : entries,
                              second = swapped(entries);
#pragma GCC unroll 16
                for (int i = 0; i < HEIGHT; ++i) {
                    const Doubles row = read(rows[i]);
                    sums[PARTS * i] += row * first;
                    if constexpr (kComplex) sums[2 * i + 1] += row * second;
                }
            });
            sum_each<2 * WD>(sums);
            store(image + PARTS * top, sums[0]), store(image + PARTS * top + WD, sums[1]);
        }
        for (Index j = width; j < pitch; ++j) image[j] = 0;
    }

    // image = K† grad. `image` must have room for two rows.
    void apply_adjoint(const float* matrix, const double* grad, double* image) const {
        constexpr int HEIGHT = 4;
        fill_zero(image, PARTS * pitch);
        for (Index top = 0; top < dim; top += HEIGHT) {
            const float* rows[HEIGHT];
            Doubles factors[HEIGHT][PARTS];
#pragma GCC unroll 4
            for (int i = 0; i < HEIGHT; ++i) {
                rows[i] = matrix + std::min(top + i, dim - 1) * width;
                for (int part = 0; part < PARTS; ++part)
                    factors[i][part] = (top + i < dim ? grad[PARTS * (top + i) + part] : 0) - Doubles{};
            }
            for_each_vector([&, step = pitch](Index j, const auto& read) __attribute__((always_inline)) {
                Doubles with_re = {}, with_im = {};
#pragma GCC unroll 4
                for (int i = 0; i < HEIGHT; ++i) {
                    const Doubles row = read(rows[i]);
                    with_re += row * factors[i][0], with_im += row * factors[i][PARTS - 1];
                }
                add_to(image + j, with_re);
                if constexpr (kComplex) add_to(image + step + j, with_im);
            });
        }
        for (Index j = 0; kComplex && j < width; j += WD)
            store(image + j, joined(load(image + j), load(image + pitch + j)));
    }

    // Σ |K_ij|² |ket_j|², or Σ |K_ij|² if the ket is null.
    double reach_of(const float* matrix, const double* ket) const {
        Doubles total = {};
        for (Index i = 0; i < dim; ++i) {
            for_each_vector([&](Index j, const auto& read) __attribute__((always_inline)) {
                const Doubles row = read(matrix + i * width),
                              squares = ket ? load(ket + j) * load(ket + j) : Doubles{} + 1;
                total += row * row * (kComplex && ket ? squares + swapped(squares) : squares);
            });
        }
        return sum(total);
    }

    // Normalises a ket and returns the inverse of its norm. A ket whose norm is one up to rounding is left unchanged,
    // so a sequence that is continued from its last ket gives the same bits as one long sequence.
    double normalise(double* ket) const {
        if (std::abs(dot(ket, ket) - 1) <= 4 * margin_of(dim, 1)) return 1;
        double peak = 0;
        for (Index j = 0; j < width; ++j) peak = std::max(peak, std::abs(ket[j]));
        const double scale = peak < DBL_MIN ? 0 : 1 / peak;
        for (Index j = 0; j < width; ++j) ket[j] *= scale;
        const double inverse = scale == 0 ? 0 : 1 / std::sqrt(dot(ket, ket));
        for (Index j = 0; j < width; ++j) ket[j] *= inverse;
        return scale * inverse;
    }

    // Runs body(sequence, three rows of scratch memory).
    template <class Body>
    void for_each_sequence(const Body& body) const {
        parallel_ranges(threads, batch, tokens * (64 + PARTS * dim * width / 2), [&](Index begin, Index end, int) {
            const Scratch<double> memory(3 * pitch);
            for (Index sequence = begin; sequence < end; ++sequence)
                fill_zero(memory, 3 * pitch), body(sequence, memory);
        });
    }

    void forward() const {
        const double *const start = call.operand<double>("start"), margin = margin_of(dim, 1);
        float* const result = call.buffer("result");
        const Scratch<double> squares(used.size());
        parallel_ranges(threads, used.size(), dim * width, [&](Index begin, Index end, int) {
            for (Index slot = begin; slot < end; ++slot) squares[slot] = reach_of(matrix(used[slot]), nullptr);
        });
        for_each_sequence([&](Index sequence, double* ket) {
            double* const image = ket + pitch;
            copy(start + sequence * width, ket);
            const double start_inverse = normalise(ket);
            for (Index token = sequence * tokens; token < (sequence + 1) * tokens; ++token) {
                double inverse = 1, logarithm = 0;
                if (kets) copy(ket, kets + token * width);
                if (is_live(token)) {
                    const float* const own = matrix(outcomes[token]);
                    apply(own, ket, image);
                    const double chance = dot(image, image), all = squares[slot(token)];
                    // The reach is at most `all`, so it is needed only for a tiny probability.
                    const bool impossible = chance < least_probability(all, all, margin) &&
                                            chance < least_probability(reach_of(own, ket), all, margin);
                    inverse = impossible ? 0 : 1 / std::sqrt(chance);
                    logarithm = impossible ? -INFINITY : std::log(chance);
                    for (Index j = 0; j < width; j += WD) store(ket + j, load(image + j) * inverse);
                }
                result[token] = float(logarithm);
                if (inverses) inverses[token] = inverse;
            }
            if (start_inverses) start_inverses[sequence] = start_inverse;
            copy(ket, last + sequence * width);
        });
    }

    void backward() const {
        const float* const upstream = call.upstream("result");
        const double* const last_upstream = call.upstream<double>("last");
        double* const start_gradient = call.gradient<double>("start");
        float* const kraus_gradient = call.gradient("kraus");
        const Scratch<double> grads(kraus_gradient ? batch * tokens * width : 0);
        for_each_sequence([&](Index sequence, double* grad) {
            double* const image = grad + pitch;
            const double* ket = last + sequence * width;
            // Turns the gradients of a unit ket and of its log squared norm into that of the ket before normalisation.
            const auto unscale = [&](double of_logarithm, double inverse) {
                if (inverse == 0) return fill_zero(grad, pitch);  // an impossible outcome's gradient may be NaN
                const double along = 2 * of_logarithm - dot(grad, ket);
                for (Index j = 0; j < width; j += WD)
                    store(grad + j, (load(grad + j) + along * load(ket + j, width - j)) * inverse);
            };
            copy(last_upstream + sequence * width, grad);
            for (Index token = (sequence + 1) * tokens - 1; token >= sequence * tokens; --token) {
                if (!is_live(token)) continue;
                unscale(upstream[token], inverses[token]);
                if (kraus_gradient) copy(grad, grads + token * width);
                apply_adjoint(matrix(outcomes[token]), grad, image), copy(image, grad);
                ket = kets + token * width;
            }
            if (start_gradient) unscale(0, start_inverses[sequence]), copy(grad, start_gradient + sequence * width);
        });
        if (kraus_gradient) sum_outer_products(grads, kraus_gradient);
    }

    // Each symbol's gradient is Σ grad ket† over its steps, in an order that does not depend on the threads.
    void sum_outer_products(const double* grads, float* gradient) const {
        const Segments segments(outcomes, batch * tokens, symbols, [&](Index token) { return is_live(token); });
        // A tile has HEIGHT rows and a task has BAND rows. CHUNK steps are gathered at a time.
        constexpr Index HEIGHT = 4, BAND = 64, CHUNK = 64;
        const Index bands = ceil_div(width, BAND),
                    floats = std::min(BAND, width) * width * (2 + segments.count() / symbols / 2);
        parallel_ranges(threads, symbols * bands, floats, [&](Index begin, Index end, int) {
            const Scratch<double> sums(BAND * pitch), right(CHUNK * pitch), left(CHUNK * BAND);
            fill_zero(right, CHUNK * pitch), fill_zero(left, CHUNK * BAND);
            for (Index task = begin; task < end; ++task) {
                const Index symbol = task / bands, first = task % bands * BAND, height = std::min(BAND, width - first);
                fill_zero(sums, round_up(height, HEIGHT) * pitch);
                const Index *const order = segments[symbol].begin(), count = segments[symbol].end() - order;
                for (Index done = 0; done < count; done += CHUNK) {
                    const Index steps = std::min(CHUNK, count - done);
                    for (Index step = 0; step < steps; ++step) {
                        copy(kets + order[done + step] * width, right + step * pitch);
                        std::copy_n(grads + order[done + step] * width + first, height, left + step * BAND);
                    }
                    for (Index top = 0; top < height; top += HEIGHT)
                        for (Index j = 0; j < width; j += 2 * WD)
                            add_tile<HEIGHT>(left + top, BAND, right + j, steps, sums + top * pitch + j);
                }
                for (Index i = 0; i < height; i += PARTS) {
                    float* const row = gradient + (symbol * dim + (first + i) / PARTS) * width;
                    for (Index j = 0; j < width; j += WD) {
                        const Doubles total =
                            joined(load(sums + i * pitch + j), load(sums + (i + PARTS - 1) * pitch + j));
                        store_numbers(row + j, Number<Doubles, false>{total}, width - j);
                    }
                }
            }
        });
    }

    template <int Height>
    INLINE void add_tile(const double* left, Index left_pitch, const double* right, Index steps, double* sums) const {
        Doubles low[Height] = {}, high[Height] = {};
        for (Index step = 0; step < steps; ++step, left += left_pitch, right += pitch) {
#pragma GCC unroll 4
            for (int i = 0; i < Height; ++i) low[i] += left[i] * load(right), high[i] += left[i] * load(right + WD);
        }
#pragma GCC unroll 4
        for (int i = 0; i < Height; ++i) add_to(sums + i * pitch, low[i]), add_to(sums + i * pitch + WD, high[i]);
    }
};

inline void forward(const Call& call) {
    call.is_complex("kraus") ? KetFilter<true>(call).forward() : KetFilter<false>(call).forward();
}

inline void backward(const Call& call) {
    call.is_complex("kraus") ? KetFilter<true>(call).backward() : KetFilter<false>(call).backward();
}
