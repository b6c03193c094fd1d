// Measures the Kronecker product of two unit kets, without storing it.
#pragma once

#include "gemm/blocked.h"
#include "gemm/microkernel.h"
#include "kets/kets.h"
#include "measure/kets.h"

// A `Reader` of unit(a) ⊗ unit(b).
template <bool kComplex>
struct Kronecker {
    using Scalar = Number<Vec, kComplex>;
    static constexpr int PARTS = kComplex ? 2 : 1;
    const Kets a, b;
    float *const a_gradient, *const b_gradient;

    explicit Kronecker(const Call& call)
        : a{call.operand("first"), call.buffer("norms"), call.size("first_dim"), !kComplex},
          b{call.operand("second"), a.norms + call.size("batch"), call.size("second_dim"), !kComplex},
          a_gradient(call.gradient("first")),
          b_gradient(call.gradient("second")) {}

    LiveTokens live(Index first, Index count) const {
        return {count, [&](Index i) { return a.norms[first + i] != 0 && b.norms[first + i] != 0; }};
    }

    // Runs body(i, j, n, offset, a_i, b_j) with entries of the unit kets, for each vector among the elements [first,
    // first + count) of a line.
    template <class Body>
    INLINE void for_each_vector(Index line, Index first, Index count, const Body& body) const {
        const float a_scale = inverse_of(a.norms[line]), b_scale = inverse_of(b.norms[line]);
        const float *const a_row = a.row(line), *const b_row = b.row(line);
        for_each_run(first, count, b.dim,
                     [&](Index i, Index j, Index run, Index offset) __attribute__((always_inline)) {
                         const Scalar x = splat_number<kComplex>(a_row + PARTS * i) * a_scale;
                         for (Index k = 0; k < run; k += W) {
                             const Scalar y = load_numbers<kComplex>(b_row + PARTS * (j + k), run - k);
                             body(i, j + k, run - k, offset + k, x, y * b_scale);
                         }
                     });
    }

    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        for_each_vector(line, first, count, [=](Index, Index, Index, Index offset, Scalar x, Scalar y) {
            store_planar(re + offset, im - re, x * y);
        });
        store_planar(re + count, im - re, Scalar{});
    }
};

template <bool kComplex>
void measure_forward(const Call& call) {
    const Kronecker<kComplex> joint(call);
    const BornRule born(call, 1, joint.a.dim * joint.b.dim);
    joint.a.find_norms(born.threads, born.batch), joint.b.find_norms(born.threads, born.batch);
    apply_born_rule(born, joint.live(0, born.batch), joint.a.field(), joint, nullptr);
    born.clamp_probabilities();
}

// Computes the gradient of the joint kets of the rows [begin, end), and contracts it with each factor on the fly.
template <bool kComplex>
void pull_back_factors(const BornRule& born, const Kronecker<kComplex>& joint, Index begin, Index end) {
    using Scalar = Number<Vec, kComplex>;
    constexpr int PARTS = kComplex ? 2 : 1;
    const Index count = end - begin, a_floats = joint.a.floats(), pitch = padded(joint.b.dim) + W;
    const Scratch<float> of_a(count * a_floats), of_b(count * PARTS * pitch);
    fill_zero(of_a, count * a_floats), fill_zero(of_b, count * PARTS * pitch);
    const auto contract = [&](Index row, Index first, Index n, const float* re, const float* im) {
        float *const a = of_a + row * a_floats, *const b = of_b + row * PARTS * pitch;
        Scalar total = {};
        joint.for_each_vector(begin + row, first, n,
                              [&](Index i, Index j, Index left, Index offset, Scalar x, Scalar y) {
                                  const Scalar grad = load_planar<kComplex>(re + offset, im - re, left);
                                  total = total + grad * conjugate(y);
                                  store_planar(b + j, pitch, load_planar<kComplex>(b + j, pitch) + grad * conjugate(x));
                                  if (left <= W) add_sum(a + PARTS * i, std::exchange(total, Scalar{}));
                              });
    };
    const LiveTokens live = joint.live(begin, count);
    const auto grads = [&](Index row, auto... rest) {
        AmplitudeGradients{born, joint.a.field(), nullptr, 1}(begin + row, rest...);
    };
    Gemm(born.engine.alone(), joint.a.field(), live.count, born.dim, born.operators)
        .run(along_terms(live.only(grads)), across_terms(born.vectors), live.only(contract));
    if (joint.a_gradient && a_floats) {
        float* const gradient = joint.a_gradient + begin * a_floats;
        copy_bytes(gradient, of_a, count * a_floats * sizeof(float));
        joint.a.from(begin).pull_back_all(1, count, gradient);
    }
    if (joint.b_gradient) {
        float* const gradient = joint.b_gradient + begin * joint.b.floats();
        for (Index row = 0; row < count; ++row)
            interleave<kComplex>(of_b + PARTS * row * pitch, pitch, joint.b.dim, gradient + row * joint.b.floats());
        joint.b.from(begin).pull_back_all(1, count, gradient);
    }
}

template <bool kComplex>
void measure_backward(const Call& call) {
    const Kronecker<kComplex> joint(call);
    const BornRule born(call, 1, joint.a.dim * joint.b.dim);
    if (born.batch && (joint.a_gradient || joint.b_gradient)) {
        const int threads = threads_for(born.threads, double(born.batch) * born.dim * (4 + born.operators / 8));
        const Index band = ceil_div(born.batch, round_up(ceil_div(born.batch, 6 * MC), threads));
        parallel(threads, ceil_div(born.batch, band), [&](Index index, int) {
            pull_back_factors(born, joint, index * band, std::min(born.batch, (index + 1) * band));
        });
    }
    if (born.vectors_gradient) pull_back_vectors(born, joint.live(0, born.batch), joint.a.field(), joint, nullptr);
}

inline void forward(const Call& call) {
    (call.is_complex("first") ? measure_forward<true> : measure_forward<false>)(call);
}
inline void backward(const Call& call) {
    (call.is_complex("first") ? measure_backward<true> : measure_backward<false>)(call);
}
