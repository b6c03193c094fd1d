// One step ρ → Σ_k K_k ρ K_k† of a scan, on packed matrices S = Re ρ + Im ρ.
//
// With R = Kᵀ, the first half of a step is U = (Sᵀ − iS) R, and the second half adds Re(U†R) to the result. That takes
// six real products, where complex matrices take eight. The adjoint step is the same with R = conj(K), and its U gives
// the gradient of K as conj(U) (S − iSᵀ). Only right operands are read as vectors, so the operators are packed once and
// the states are read in place.
//
// With real operators the states are symmetric. Then U = S R, only the upper triangle of UᵀR is computed, and the
// gradient is 2 U S.
#pragma once

#include "simd/vec.h"

// How the threads of one sequence share a step: by groups of operators, or else by bands of rows.
struct StepThreads {
    int groups = 1, bands = 1;
};

// The products of one sequence. A right operand is stored in panels, whose rows are two vectors: the real and imaginary
// parts of one vector of columns, or two vectors of real columns.
template <class Real, bool kComplex>
class Stepper {
  public:
    using Vec = VecOf<Real>;
    static constexpr int W = Simd<Real>::width, COLUMNS = kComplex ? W : 2 * W;

    static Index panel_size(Index dim) { return ceil_div(dim, COLUMNS) * dim * 2 * W; }
    // The offset in the panels of the vector that starts at this row and column. Its imaginary part follows it.
    static INLINE Index place(Index dim, Index row, Index column) {
        return (column / COLUMNS * dim + row) * 2 * W + column % COLUMNS;
    }
    static Index scratch_size(Index dim, StepThreads threads) {
        return panel_size(dim) + threads.groups * group_size(dim);
    }

    Stepper(Index dim, Index count, StepThreads threads, Real* scratch)
        : dim_(dim), count_(count), threads_(threads), state_panels_(scratch), groups_(scratch + panel_size(dim)) {
        fill_zero(scratch, scratch_size(dim, threads));
    }

    // `result` may be the same as `state`. An adjoint step also adds the operators' gradients to `gradients`, if it is
    // given those panels and the state `before` the forward step.
    void step(const Real* state, const Real* operators, Real* result, const Real* before = nullptr,
              Real* gradients = nullptr) const {
        if (gradients) pack_state(before);
        const auto run_group = [&](Index group, int) {
            Real *const half = groups_ + group * group_size(dim_), *const total = half + dim_ * half_pitch(dim_);
            const Index first = group * count_ / threads_.groups, size = panel_size(dim_);
            for (Index k = first; k < (group + 1) * count_ / threads_.groups; ++k) {
                first_half(state, operators + k * size, half);
                second_half(half, operators + k * size, total, k > first);
                if (gradients) add_gradient(half, gradients + k * size);
            }
        };
        threads_.groups == 1 ? run_group(0, 0) : parallel(threads_.groups, threads_.groups, run_group);
        collect(result);
    }

    // target = base + addend, where a null base is zero. For real states, only the symmetric part of the addend is
    // used.
    void add(const Real* base, const Real* addend, Real* target) const {
        const Index dim = dim_;
        const auto put = [=](Index at, Vec value, Index count) {
            store(target + at, base ? load(base + at, count) + value : value, count);
        };
        if constexpr (kComplex) {
            for (Index at = 0; at < dim * dim; at += W) put(at, load(addend + at, dim * dim - at), dim * dim - at);
        } else {
            for_each_square([&](Index top, Index left) __attribute__((always_inline)) {
                Vec mirror[W];
                load_transposed(addend, dim, top, left, mirror);
#pragma GCC unroll 16
                for (int i = 0; i < W; ++i) {
                    const Index at = (top + i) * dim + left;
                    if (top + i < dim)
                        put(at, Real(0.5) * load(addend + at, dim - left) + Real(0.5) * mirror[i], dim - left);
                }
            });
        }
    }

  private:
    // The rows of a tile. Each row's sums take two registers.
    static constexpr int HEIGHT = kComplex ? QLAYERS_REGISTERS / 4 : QLAYERS_REGISTERS * 3 / 8;

    static Index padded(Index dim) { return round_up(dim, COLUMNS); }
    // The pitch is an odd number of vectors, so that a column spreads over the cache sets.
    static Index half_pitch(Index dim) { return (kComplex ? 2 : 1) * padded(dim) + W; }
    static Index group_size(Index dim) { return round_up(dim * (half_pitch(dim) + padded(dim)), 32); }

    struct Scalars {
        const Real* data;
        Index row_step, term_step;
        INLINE Real operator()(Index row, Index term) const { return data[row * row_step + term * term_step]; }
    };

    // Adds some rows of (a − ib) times a panel to the totals. With real operators, b is not used.
    template <int Height, int Vectors>
    static INLINE void multiply(Vec (&totals)[Height][Vectors], Scalars a, Scalars b, const Real* panel, Index terms) {
        for (Index j = 0; j < terms; ++j, panel += 2 * W) {
            const Vec first = load(panel), second = load(panel + W);
#pragma GCC unroll 12
            for (int i = 0; i < Height; ++i) {
                const Real x = a(i, j);
                totals[i][0] += x * first;
                if constexpr (Vectors == 2) totals[i][1] += x * second;
                if constexpr (kComplex) totals[i][0] += b(i, j) * second, totals[i][1] -= b(i, j) * first;
            }
        }
    }

    // Runs body(row, vector, sum) over a tile.
    template <int Height, int Vectors, class Body>
    static INLINE void for_each_sum(Vec (&totals)[Height][Vectors], const Body& body) {
#pragma GCC unroll 12
        for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 2
            for (int v = 0; v < Vectors; ++v) body(i, v, totals[i][v]);
        }
    }

    // Each row of U is its real parts followed by its imaginary parts.
    void first_half(const Real* state, const Real* panels, Real* half) const {
        const Index dim = dim_, pitch = half_pitch(dim), second = kComplex ? padded(dim) : W;
        for_each_tile([=](auto& totals, Index top, Index left) __attribute__((always_inline)) {
            multiply(totals, {state + top, 1, dim}, {state + top * dim, dim, 1}, panels + place(dim, 0, left), dim);
            for_each_sum(totals,
                         [=](int i, int v, Vec sum) { store(half + (top + i) * pitch + left + v * second, sum); });
        });
    }

    void second_half(const Real* half, const Real* panels, Real* total, bool adds) const {
        const Index dim = dim_, pitch = half_pitch(dim), width = padded(dim);
        for_each_tile([=](auto& totals, Index top, Index left) __attribute__((always_inline)) {
            const Real *u = half + top, *r = panels + place(dim, 0, left);
            const auto put = [=](int i, int v, Vec sum) {
                Real* const target = total + (top + i) * width + left + v * W;
                store(target, adds ? load(target) + sum : sum);
            };
            if constexpr (kComplex) {
                for (Index j = 0; j < dim; ++j, u += pitch, r += 2 * W)
                    for_each_sum(totals, [=](int i, int v, Vec& sum) { sum += u[v * width + i] * load(r + v * W); });
                constexpr int height = sizeof(totals) / sizeof(totals[0]);
#pragma GCC unroll 8
                for (int i = 0; i < height; ++i) put(i, 0, totals[i][0] + totals[i][1]);
            } else if (left + COLUMNS > top) {
                multiply(totals, {u, 1, pitch}, {}, r, dim);
                for_each_sum(totals, put);
            }
        });
    }

    void add_gradient(const Real* half, Real* gradient) const {
        const Index dim = dim_, pitch = half_pitch(dim), width = padded(dim);
        const Real* const panels = state_panels_;
        for_each_tile([=](auto& totals, Index top, Index left) __attribute__((always_inline)) {
            const Real* const u = half + top * pitch;
            multiply(totals, {u, pitch, 1}, {u + width, pitch, 1}, panels + place(dim, 0, left), dim);
            Real* const target = gradient + place(dim, top, left);
            for_each_sum(totals, [=](int i, int v, Vec sum) { add_to(target + (2 * i + v) * W, sum); });
        });
    }

    // Loads the tile at (top, left) of a matrix's transpose.
    INLINE void load_transposed(const Real* matrix, Index pitch, Index top, Index left, Vec (&square)[W]) const {
#pragma GCC unroll 16
        for (int i = 0; i < W; ++i)
            square[i] = left + i < dim_ ? load(matrix + (left + i) * pitch + top, pitch - top) : Vec{};
        transpose(square);
    }

    // Packs S − iSᵀ, or 2 S if it is real, into panels.
    void pack_state(const Real* state) const {
        const Index dim = dim_;
        for_each_square([&](Index top, Index left) __attribute__((always_inline)) {
            [[maybe_unused]] Vec mirror[W];
            if constexpr (kComplex) load_transposed(state, dim, top, left, mirror);
#pragma GCC unroll 16
            for (int i = 0; i < W; ++i) {
                if (top + i >= dim) break;
                Real* const target = state_panels_ + place(dim, top + i, left);
                store(target, load(state + (top + i) * dim + left, dim - left) * Real(kComplex ? 1 : 2));
                if constexpr (kComplex) store(target + W, -mirror[i]);
            }
        });
    }

    // Adds up the groups' totals. A real result gets its lower triangle from the upper one.
    void collect(Real* result) const {
        const Index dim = dim_, width = padded(dim);
        Real* const total = groups_ + dim * half_pitch(dim);
        for (int group = 1; group < threads_.groups; ++group)
            for (Index at = 0; at < dim * width; at += W)
                add_to(total + at, load(total + group * group_size(dim) + at));
        Vec lanes;
        for (int i = 0; i < W; ++i) lanes[i] = Real(i);
        for_each_square([&](Index top, Index left) __attribute__((always_inline)) {
            Vec mirror[W] = {};
            if (!kComplex && left <= top) load_transposed(total, width, top, left, mirror);
#pragma GCC unroll 16
            for (int i = 0; i < W; ++i) {
                if (top + i >= dim) break;
                Vec row = load(total + (top + i) * width + left);
                if constexpr (!kComplex) row = lanes < Real(top + i - left) ? mirror[i] : row;
                store(result + (top + i) * dim + left, row, dim - left);
            }
        });
    }

    template <class Body>
    INLINE void for_each_square(const Body& body) const {
        for (Index top = 0; top < dim_; top += W)
            for (Index left = 0; left < dim_; left += W) body(top, left);
    }

    template <int Height, class Body>
    INLINE void for_rows(Index top, Index end, const Body& body) const {
        const Index dim = dim_;
        for (; top + Height <= end; top += Height) {
            Index left = 0;
            for (; left + (kComplex ? 0 : W) < dim; left += COLUMNS) {
                Vec totals[Height][2] = {};
                body(totals, top, left);
            }
            if constexpr (!kComplex) {
                Vec totals[Height][1] = {};
                if (left < dim) body(totals, top, left);
            }
        }
        if constexpr (Height > 1) for_rows<Height % 3 ? Height / 2 : Height / 3 * 2>(top, end, body);
    }

    // Runs body(zeroed accumulators, first row, first column) over the tiles of a matrix.
    template <class Body>
    void for_each_tile(const Body& body) const {
        const auto rows = [&](Index top, Index end)
                              __attribute__((noinline)) { for_rows<HEIGHT>(top, end, Body(body)); };
        if (threads_.bands == 1) return rows(0, dim_);
        parallel(threads_.bands, ceil_div(dim_, HEIGHT),
                 [&](Index band, int) { rows(band * HEIGHT, std::min(dim_, (band + 1) * HEIGHT)); });
    }

    Index dim_, count_;
    StepThreads threads_;
    Real *state_panels_, *groups_;
};
