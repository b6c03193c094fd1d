// The arguments and the arithmetic that attention_lanes.h and attention_tiles.h share.
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"

enum class Score { dot, real, complex };

// exp(x) for x ≤ 0, to about 1e-7. It returns zero below -64, so that its products are never subnormal, which is slow.
INLINE Vec softmax_exp(Vec x) {
    const float rounder = 12582912 + 127;  // adding it leaves the biased exponent in the low bits
    const Vec shifted = x * 1.44269504f + rounder, doublings = shifted - rounder;
    const Vec r = x - doublings * 0.693359375f + doublings * 2.12194440e-4f;
    const Vec high = ((1.38368463e-3f * r + 8.37481581e-3f) * r + 4.16682251e-2f) * r + 0.166664198f;
    const Vec power = (((high * r + 0.499999911f) * r + 1) * r + 1) * Vec(Bits(shifted) << 23);
    return x < -64 ? Vec{} : power;
}

// The queries or the keys.
struct AttentionInput {
    Kets kets;
    float* gradient;
};

struct Attention : Pass {
    explicit Attention(const Call& call) : Pass(call) {}  // an inherited one would lack the level's target options

    const Index positions = call.size("positions"), tokens = call.size("tokens"), features = call.size("second_dim");
    const bool causal = call.size("causal"), real = call.dtype("query") == Dtype::float32;
    const Score score = call.is("score", "dot") ? Score::dot : real ? Score::real : Score::complex;
    const Index dim = call.size("dim") * (score == Score::dot && !real ? 2 : 1);

    const AttentionInput query = {{call.operand("query"), call.buffer("query_norms"), dim, score != Score::complex, -1},
                                  call.gradient("query")};
    const AttentionInput key = {{call.operand("key"), call.buffer("key_norms"), dim, score != Score::complex},
                                call.gradient("key")};
    const float *const value = call.operand("value"), *const scale = call.operand("scale");
    const float *const bias = call.operand("bias"), *const upstream = call.upstream("result");
    const bool* const mask = call.operand<bool>("mask");
    float *const result = call.buffer("result"), *const value_gradient = call.gradient("value");
    float *const scale_gradient = call.gradient("scale"), *const bias_gradient = call.gradient("bias");

    // `token` is an index into the tokens of the whole batch.
    bool is_live(Index token) const { return (!mask || mask[token]) && (!bias || bias[token] != -INFINITY); }
};

template <Score Kind>
INLINE Vec score_of(Complex z) {
    return Kind == Score::dot ? z.re : Kind == Score::real ? z.re * z.re : z.re * z.re + z.im * z.im;
}

// What the gradient of the scale needs, for the query in each lane: the sums over its keys of grad · score, of grad and
// of weight · score, where grad is a logit's gradient.
struct ScaleSums {
    Vec weighed, grads, mean_score;

    INLINE void add(Vec grad, Vec weight, Vec score) {
        weighed += grad * score, grads += grad, mean_score += weight * score;
    }
    INLINE void add(const ScaleSums& more) {
        weighed += more.weighed, grads += more.grads, mean_score += more.mean_score;
    }
    // The grads sum to zero up to rounding. That rounding is subtracted, since large scores would magnify it.
    INLINE Vec gradient() const { return weighed - grads * mean_score; }
};
