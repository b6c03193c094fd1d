// Applies a small matrix to two subsystems of each ket, in one pass over the kets.
#pragma once

#include "binding/pass.h"
#include "gemm/dispatch.h"

// Rows of real or interleaved complex numbers. The offsets count floats.
struct Strip {
    float* data;
    const Index* offsets;
};

// A ket is viewed as a matrix whose rows index the gate's two subsystems, and whose columns index all the others. It is
// processed in strips of columns: in place if long runs of columns are contiguous, and otherwise in a copy.
template <bool kComplex>
struct Subsystems : Pass {
    using Pass::Pass;
    static constexpr int PARTS = kComplex ? 2 : 1;
    static constexpr Index STRIP = 128, SHARE = 32 * STRIP;  // the columns of one strip, and of one task
    const Index first_dim = call.size("first_dim"), gap = call.size("positions"), second_dim = call.size("second_dim");
    const Index inner = call.size("inner"), side = first_dim * second_dim, columns = call.size("tokens") * gap * inner;
    const Index shares = ceil_div(columns, SHARE);
    const bool in_place = inner >= W;

    // Runs body(task, floats, inputs, output, scratch) over the strips of each task, and then finish(task, scratch).
    template <int Inputs, class Body, class Finish>
    void for_each_strip(const float* const (&sources)[Inputs], float* target, Index scratch_floats, const Body& body,
                        const Finish& finish) const {
        if (!side || !batch || !columns) return;
        constexpr Index PITCH = PARTS * STRIP + W;
        const Scratch<Index> in_ket(side), in_copy(side);
        for (Index row = 0; row < side; ++row) {
            in_ket[row] = PARTS * (row / second_dim * gap * second_dim + row % second_dim) * inner;
            in_copy[row] = row * PITCH;
        }
        const WorkerScratch memory(threads, (Inputs + 1) * side * PITCH + scratch_floats);
        const Index work = std::min(columns, SHARE) * side * (4 + side);
        parallel_ranges(threads, batch * shares, work, [&](Index begin, Index end, int worker) {
            float *const copies = memory[worker], *const scratch = copies + (Inputs + 1) * side * PITCH;
            for (Index task = begin; task < end; ++task) {
                const Index first = task % shares * SHARE, last = std::min(columns, first + SHARE);
                Index c = first % inner, b = first / inner % gap, a = first / inner / gap;
                Index at =
                    PARTS * (task / shares * columns * side + (a * first_dim * gap + b) * second_dim * inner + c);
                const auto advance = [&](Index count) {
                    at += PARTS * count;
                    if ((c += count) < inner) return;
                    c = 0, at += PARTS * (second_dim - 1) * inner;
                    if (++b == gap) b = 0, at += PARTS * (first_dim - 1) * gap * second_dim * inner;
                };
                fill_zero(scratch, scratch_floats);
                for (Index column = first, count; column < last; column += count) {
                    count = std::min({last - column, in_place ? inner - c : STRIP, 4 * STRIP});
                    Strip inputs[Inputs];
                    if (in_place) {
                        for (int k = 0; k < Inputs; ++k) inputs[k] = {const_cast<float*>(sources[k]) + at, in_ket};
                        body(task, PARTS * count, inputs, Strip{target ? target + at : nullptr, in_ket}, scratch);
                        advance(count);
                        continue;
                    }
                    Index starts[STRIP];
                    for (Index n = 0; n < count; ++n) starts[n] = at, advance(1);
                    for (int k = 0; k < Inputs; ++k) {
                        inputs[k] = {copies + k * side * PITCH, in_copy};
                        for (Index row = 0; row < side; ++row) {
                            const float* const from = sources[k] + in_ket[row];
                            float* const to = inputs[k].data + row * PITCH;
#pragma GCC unroll 4
                            for (Index n = 0; n < count; ++n) std::memcpy(to + PARTS * n, from + starts[n], 4 * PARTS);
                        }
                    }
                    float* const output = copies + Inputs * side * PITCH;
                    body(task, PARTS * count, inputs, Strip{output, in_copy}, scratch);
                    for (Index row = 0; target && row < side; ++row) {
                        float* const to = target + in_ket[row];
#pragma GCC unroll 4
                        for (Index n = 0; n < count; ++n)
                            std::memcpy(to + starts[n], output + row * PITCH + PARTS * n, 4 * PARTS);
                    }
                }
                finish(task, scratch);
            }
        });
    }

    template <int Height>
    void apply_rows(const Matrix& gate, Index floats, Strip input, Strip output) const {
        const Index rows = side, step = PARTS * gate.column_step;
        for (Index top = 0; top < rows; top += Height) {
            const float* entries[Height];
            float* targets[Height];
#pragma GCC unroll 4
            for (int i = 0; i < Height; ++i) {  // past the end the last row is repeated
                entries[i] = gate.address(std::min(top + i, rows - 1), 0);
                targets[i] = output.data + output.offsets[std::min(top + i, rows - 1)];
            }
            for (Index n = 0; n < floats; n += W) {
                Vec of_re[Height] = {}, of_im[Height] = {};
                for (Index j = 0; j < rows; ++j) {
                    const Vec value = load(input.data + input.offsets[j] + n, floats - n);
#pragma GCC unroll 4
                    for (int i = 0; i < Height; ++i) {
                        of_re[i] += value * entries[i][j * step];
                        if constexpr (kComplex) of_im[i] += value * entries[i][j * step + 1];
                    }
                }
#pragma GCC unroll 4
                for (int i = 0; i < Height; ++i)
                    store(targets[i] + n, kComplex ? of_re[i] + times_i(of_im[i]) * gate.im_sign : of_re[i],
                          floats - n);
            }
        }
    }

    void apply(const Matrix& gate, Index floats, Strip input, Strip output) const {
        side <= 2 ? apply_rows<2>(gate, floats, input, output) : apply_rows<4>(gate, floats, input, output);
    }

    Matrix gates() const {
        return {const_cast<float*>(call.operand("gate")), !kComplex, side, side, side * side, side, 1};
    }
};

template <bool kComplex>
void gate_forward(const Call& call) {
    const Subsystems<kComplex> all(call);
    const Matrix gates = all.gates();
    const float* const sources[] = {call.operand("state")};
    const auto body = [&](Index task, Index floats, const Strip* inputs, Strip output, float*) {
        all.apply(gates[task / all.shares], floats, inputs[0], output);
    };
    all.for_each_strip(sources, call.buffer("result"), 0, body, [](Index, float*) {});
}

// Adds Σ upstream[i] conj(ket[j]) to the vectors that accumulate the gradient of each entry (i, j) of the gate.
template <bool kComplex>
void add_outer(Index side, Index floats, Strip upstream, Strip ket, float* sums) {
    for (Index i = 0; i < side; i += 2) {
        const float* const upper = upstream.data + upstream.offsets[i];
        const float* const lower = upstream.data + upstream.offsets[std::min(i + 1, side - 1)];
        for (Index j = 0; j < side; ++j) {
            const float* const row = ket.data + ket.offsets[j];
            Number<Vec, kComplex> above = {}, below = {};
            for (Index n = 0; n < floats; n += W) {
                const Vec value = load(row + n, floats - n);
                const Vec first = load(upper + n, floats - n), second = load(lower + n, floats - n);
                above.re += first * value, below.re += second * value;
                if constexpr (kComplex) above.im += first * times_i(value), below.im += second * times_i(value);
            }
            const auto add = [&](Index row, auto value) {
                float* const entry = sums + (kComplex ? 2 : 1) * W * (row * side + j);
                store_planar(entry, W, load_planar<kComplex>(entry, W) + value);
            };
            add(i, above);
            if (i + 1 < side) add(i + 1, below);
        }
    }
}

template <bool kComplex>
void gate_backward(const Call& call) {
    const Subsystems<kComplex> all(call);
    const Matrix adjoints = all.gates().adjoint();
    float *const of_state = call.gradient("state"), *const of_gate = call.gradient("gate");
    const Index entries = of_gate ? all.PARTS * all.side * all.side : 0;
    const Scratch<float> partial(all.batch * all.shares * entries);
    const float* const sources[] = {call.upstream("result"), call.operand("state")};
    const auto body = [&](Index task, Index floats, const Strip* inputs, Strip output, float* sums) {
        if (of_state) all.apply(adjoints[task / all.shares], floats, inputs[0], output);
        if (of_gate) add_outer<kComplex>(all.side, floats, inputs[0], inputs[1], sums);
    };
    all.for_each_strip(sources, of_state, W * entries, body, [&](Index task, float* sums) {
        for (Index i = 0; i < entries; ++i) partial[task * entries + i] = sum(load(sums + W * i));
    });
    for (Index state = 0; state < all.batch; ++state) {
        for (Index i = 0; i < entries; ++i) {
            double total = 0;
            for (Index share = 0; share < all.shares; ++share)
                total += partial[(state * all.shares + share) * entries + i];
            of_gate[state * entries + i] = float(total);
        }
    }
}

inline void forward(const Call& call) { (call.is_complex("state") ? gate_forward<true> : gate_forward<false>)(call); }
inline void backward(const Call& call) {
    (call.is_complex("state") ? gate_backward<true> : gate_backward<false>)(call);
}
