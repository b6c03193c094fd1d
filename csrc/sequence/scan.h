// What the scans over density matrices share: packed Kraus operators, their gradients, and the division of the
// sequences among threads.
#pragma once

#include "sequence/scan_step.h"
#include "sequence/symbols.h"

// The gradient of one symbol's operators, in panels. Summing in two levels keeps it accurate. Each level is cleared on
// first use.
template <class Real>
class TwoLevelSum {
  public:
    static Index levels(Index terms) { return (terms > 0) + (terms > RUN); }

    TwoLevelSum(Real* memory, Index size) : memory_(memory), size_(size) {}

    Real* for_next_term() {
        if (terms_ == RUN) fill_zero(memory_ + size_, size_);
        if (terms_ % RUN == 0) {
            for (Index i = 0; terms_ && i < size_; i += Simd<Real>::width)
                add_to(memory_ + size_ + i, load(memory_ + i));
            fill_zero(memory_, size_);
        }
        return ++terms_, memory_;
    }
    INLINE VecOf<Real> at(Index i) const {
        if (!terms_) return VecOf<Real>{};
        return terms_ > RUN ? load(memory_ + i) + load(memory_ + size_ + i) : load(memory_ + i);
    }

  private:
    static constexpr Index RUN = 256;
    Real* memory_;
    Index size_, terms_ = 0;
};

template <class Real, bool kComplex>
struct Scan : Outcomes {
    using Step = Stepper<Real, kComplex>;
    using Scalar = Number<VecOf<Real>, kComplex>;
    static constexpr int W = Step::W, PARTS = kComplex ? 2 : 1;

    const Index count = call.size("branches"), area = dim * dim, size = count * Step::panel_size(dim);
    const Real* const start = call.operand<Real>("start");
    const float* const kraus = call.operand("kraus");
    float* const kraus_gradient = call.gradient("kraus");

    Scan(const Call& call, Index symbols, const Index* outcomes) : Outcomes(call, symbols, outcomes) {
        const double step_floats = double(size) * (dim + 16) * sizeof(Real) / 64;
        const bool few = batch < 0.8 * round_up(batch, threads) && step_floats > (1 << 16);
        if (few) {  // groups are preferred: they synchronise once a step, and each keeps its operators in cache
            const int groups = int(std::min<Index>(count, threads_for(threads, step_floats)));
            const int bands = threads_for(threads, step_floats / count);
            (groups >= bands ? step_threads_.groups : step_threads_.bands) = std::max(groups, bands);
        }
        parts_ = few ? 1 : int(std::clamp<Index>(batch, 1, threads_for(threads, step_floats * batch * tokens)));
        pack_operators();
        if (kraus_gradient) make_sums();
    }

    const Real* operators(Index slot) const { return panels_ + slot * size; }

    // Runs body(sequence, part, stepper, start state, room for one state and one row) for each sequence. Each part
    // takes its sequences in a fixed order, so its sums are reproducible.
    template <class Body>
    void for_each_sequence(const Body& body) const {
        const Index scratch = Step::scratch_size(dim, step_threads_), room = round_up(area, W);
        const Index stride = round_up(scratch + 2 * room + dim + W, 32);
        const Scratch<Real> memory(parts_ * stride);
        parallel(parts_, parts_, [&](Index part, int) {
            const Step stepper(dim, count, step_threads_, memory + part * stride);
            Real* const first = memory + part * stride + scratch;
            for (Index sequence = part; sequence < batch; sequence += parts_) {
                stepper.add(nullptr, start + sequence * area, first);
                fill_zero(first + room, room);
                body(sequence, part, stepper, first, first + room);
            }
        });
    }

    // Turns `grad`, the gradient of a step's result, into that of the state `before` the step.
    void step_back(Index token, Index part, const Step& stepper, const Real* before, Real* grad) {
        Real* const sums = kraus_gradient ? sums_[slot(token) * parts_ + part].for_next_term() : nullptr;
        stepper.step(grad, operators(slot(token)), grad, before, sums);
    }

    void write_kraus_gradient() const {
        if (!kraus_gradient) return;
        parallel_ranges(threads, symbols * count * dim, PARTS * dim * parts_, [&](Index begin, Index end, int) {
            for (Index row = begin; row < end; ++row) {
                const Index slot = slots[row / dim / count], k = row / dim % count;
                for (Index left = 0; left < dim; left += W) {
                    const Index at = k * Step::panel_size(dim) + Step::place(dim, row % dim, left);
                    Scalar total = {};
                    for (Index part = slot * parts_; slot >= 0 && part < (slot + 1) * parts_; ++part) {
                        total.re += sums_[part].at(at);
                        if constexpr (kComplex) total.im += sums_[part].at(at + W);
                    }
                    store_numbers(kraus_gradient + PARTS * (row * dim + left), total, dim - left);
                }
            }
        });
    }

    void copy(const Real* source, Real* target) const { copy_bytes(target, source, area * sizeof(Real)); }

  private:
    // There is a sum for each symbol and part, but it gets memory only if that symbol occurs in that part. So many
    // symbols on many threads need little memory.
    void make_sums() {
        std::vector<Index> terms(used.size() * parts_);
        for (Index sequence = 0; sequence < batch; ++sequence)
            for (Index token = sequence * tokens; token < (sequence + 1) * tokens; ++token)
                if (is_live(token)) ++terms[slot(token) * parts_ + sequence % parts_];
        Index levels = 0;
        for (const Index number : terms) levels += TwoLevelSum<Real>::levels(number);
        Real* memory = sum_memory_.reserve(levels * size);
        for (const Index number : terms)
            sums_.emplace_back(memory, size), memory += TwoLevelSum<Real>::levels(number) * size;
    }

    void pack_operators() {
        Real* const panels = panels_.reserve(used.size() * size);
        parallel_ranges(threads, used.size() * count, 2 * PARTS * area, [&](Index begin, Index end, int) {
            for (Index index = begin; index < end; ++index) {
                const float* const source = kraus + PARTS * (used[index / count] * count + index % count) * area;
                for (Index left = 0; left < dim; left += W)
                    for (Index top = 0; top < dim; top += W)
                        pack_square(source, top, left,
                                    panels + index * Step::panel_size(dim) + Step::place(dim, top, left));
            }
        });
    }

    // Packs one tile of Kᵀ in the forward pass, and of conj(K) in the backward pass.
    void pack_square(const float* matrix, Index top, Index left, Real* target) const {
        const Index row = call.backward ? top : left, column = call.backward ? left : top;
        VecOf<Real> parts[PARTS][W];
        for (Index i = 0; i < W; ++i) {
            Scalar z = {};
            if (row + i < dim)
                z = load_numbers<kComplex, Real>(matrix + PARTS * ((row + i) * dim + column), dim - column);
            parts[0][i] = z.re;
            if constexpr (kComplex) parts[1][i] = call.backward ? -z.im : z.im;
        }
        for (int part = 0; part < PARTS; ++part) {
            if (!call.backward) transpose(parts[part]);
            for (Index i = 0; i < std::min<Index>(W, dim - top); ++i)
                store(target + (2 * i + part) * W, parts[part][i]);
        }
    }

    std::vector<TwoLevelSum<Real>> sums_;
    Scratch<Real> panels_, sum_memory_;
    StepThreads step_threads_;
    int parts_;
};
