// The expectations <X>, <Y> and <Z> of each qubit.
//
// Kets are read in blocks that stay in the cache. The lanes of a vector hold W samples if there are few qubits, and
// otherwise the lowest bits of one sample's index.
#pragma once

#include "binding/pass.h"
#include "kets/kets.h"
#include "simd/batch_lanes.h"

constexpr int LANE_BITS = __builtin_ctz(W), BLOCK_BITS = 10, MOST_IN_LANES = 6, MOST_BITS = 64;

struct Readout : Pass {
    explicit Readout(const Call& call) : Pass(call) {}

    const Kets kets = kets_of(call, "kets", call.buffer("norms"), call.size("dim"));
    const float* const upstream = call.upstream("result");
    float *const result = call.buffer("result"), *const values = call.buffer("values");
    float* const gradient = call.gradient("kets");
    const int qubits = int(call.size("qubits"));
    const Index outputs = call.size("outputs");
    const Index places[3] = {call.size("x_place"), call.size("y_place"), call.size("z_place")};  // negative if absent
    const bool flips = places[0] >= 0 || places[1] >= 0, in_lanes = qubits <= MOST_IN_LANES;

    // From the lowest up, the bits of an index select the lane, the vector and the block.
    const int lane_bits = in_lanes ? 0 : LANE_BITS, block_bits = std::min(qubits, BLOCK_BITS);
    const int vector_bits = block_bits - lane_bits;
    const Index size = Index(1) << vector_bits, blocks = kets.dim >> block_bits;
    const Index tasks = in_lanes ? ceil_div(batch, W) : batch * blocks;

    // The output for a letter and a bit of the index. Wire 0 is the highest bit.
    Index output(int letter, int bit) const { return places[letter] * qubits + qubits - 1 - bit; }
};

// One thread's memory. The transposes may write W more vectors than they are asked for.
struct Block {
    static Index room(const Readout& r) { return W * (5 * r.size + 2 * r.outputs + 3 * W); }

    Block(const Readout& r, float* memory)
        : ket(reinterpret_cast<Complex*>(memory)),
          weights(reinterpret_cast<Vec*>(ket + r.size)),
          scratch(weights + r.size),
          outputs(scratch + 2 * r.size + W),
          values(outputs + r.outputs + W) {}

    Complex* ket;
    Vec *weights, *scratch, *outputs, *values;
};

INLINE Vec sign_of_lanes(int bit) { return (lane_numbers() >> bit & 1) == 0 ? splat(1) : splat(-1); }
INLINE Vec clamped(Vec x) { return x > 1 ? splat(1) : x < -1 ? splat(-1) : x; }

// Loads the kets of up to W samples into `block.scratch`, without normalising them.
inline void load_samples(const Readout& r, Index first, Index count, const Block& block) {
    into_lanes(r.kets.row(first), count, r.kets.floats(), block.scratch);
}

inline void scale_samples(const Readout& r, Vec factors, const Block& block) {
    for (Index i = 0; i < r.size; ++i) {
        const Vec* const x = block.scratch;
        block.ket[i].re = x[r.kets.real ? i : 2 * i] * factors;
        block.ket[i].im = r.kets.real ? Vec{} : x[2 * i + 1] * factors;
    }
}

// Calls found(letter, bit, sum) for each bit that selects a vector, and returns the sum of the squares.
template <class Found>
INLINE Vec read_vector_bits(const Readout& r, const Block& block, const Found& found) {
    const Complex* const ket = block.ket;
    for (int bit = 0; r.flips && bit < r.vector_bits; ++bit) {
        const Index step = Index(1) << bit;
        Complex cross = {};
        for (Index pair = 0; pair < r.size / 2; ++pair) {
            const Index i = pair + (pair & -step);
            cross = cross + conjugate(ket[i]) * ket[i + step];
        }
        found(0, r.lane_bits + bit, cross.re * 2), found(1, r.lane_bits + bit, cross.im * 2);
    }
    // Summing out the highest bit halves what is left, so all Z expectations together take two passes.
    Vec* const squares = block.weights;
    for (Index i = 0; i < r.size; ++i) squares[i] = squared_modulus(ket[i]);
    for (int bit = r.vector_bits; bit-- > 0;) {
        const Index half = Index(1) << bit;
        Vec difference = {};
        for (Index i = 0; i < half; ++i) difference += squares[i] - squares[i + half], squares[i] += squares[i + half];
        found(2, r.lane_bits + bit, difference);
    }
    return squares[0];
}

inline void read_samples(const Readout& r, Index first, const Block& block) {
    const Index count = std::min<Index>(W, r.batch - first);
    load_samples(r, first, count, block);
    Vec even = {}, odd = {};
    for (Index i = 0; i + 1 < r.kets.floats(); i += 2)
        even += block.scratch[i] * block.scratch[i], odd += block.scratch[i + 1] * block.scratch[i + 1];
    const Vec squares = even + odd;
    Vec norms = square_root(squares);
    for (unsigned rare = ~lanes_of(is_accurate(squares)) & ((1u << count) - 1); rare; rare &= rare - 1)
        norms[__builtin_ctz(rare)] = norm_of(r.kets.row(first + __builtin_ctz(rare)), r.kets.floats());
    store(r.kets.norms + first, norms, count);
    scale_samples(r, inverse_of(norms), block);
    read_vector_bits(r, block, [&](int letter, int bit, Vec sum) {
        if (r.places[letter] >= 0) block.outputs[r.output(letter, bit)] = clamped(sum);
    });
    out_of_lanes(block.outputs, count, r.outputs, r.result + first * r.outputs);
}

// Fills `sums` with the block's part of <ket| P |ket> for each output, followed by the block's squared norm.
inline void read_block(const Readout& r, Index sample, Index number, const Block& block, double* sums) {
    const Index first = number << r.block_bits, floats = r.kets.floats() / r.blocks;
    const float norm = norm_of(r.kets.row(sample) + number * floats, floats), inverse = inverse_of(norm);
    const double square = double(norm) * norm;
    const auto found = [&](int letter, int bit, double sum) {
        if (r.places[letter] >= 0) sums[r.output(letter, bit)] = sum;
    };
    for (Index i = 0; i < r.size; ++i) put(block.ket + i, r.kets.at(sample, first + i * W) * inverse);
    const Vec total =
        read_vector_bits(r, block, [&](int letter, int bit, Vec x) { found(letter, bit, sum(x) * square); });
    sums[r.outputs] = square;
    for (int bit = 0; bit < LANE_BITS; ++bit) {
        const Mask partner = lane_numbers() ^ (1 << bit);
        found(2, bit, sum(total * sign_of_lanes(bit)) * square);
        if (!r.flips) continue;
        Complex cross = {};
        for (Index i = 0; i < r.size; ++i) cross = cross + conjugate(block.ket[i]) * permute(block.ket[i], partner);
        found(0, bit, sum(cross.re) * square), found(1, bit, sum(cross.im * sign_of_lanes(bit)) * square);
    }
    for (int bit = r.block_bits; bit < r.qubits; ++bit) {
        const Index step = Index(1) << bit;
        Complex cross = {};
        for (Index i = 0; r.flips && !(first & step) && i < r.size; ++i)
            cross = cross + conjugate(block.ket[i]) * r.kets.at(sample, first + step + i * W);
        found(0, bit, 2.0 * sum(cross.re) * norm), found(1, bit, 2.0 * sum(cross.im) * norm);
        found(2, bit, first & step ? -square : square);
    }
}

// Adds up the sums of a sample's blocks, in a fixed order.
inline void finish(const Readout& r, Index sample, double* sums) {
    for (Index number = 1; number < r.blocks; ++number)
        for (Index i = 0; i <= r.outputs; ++i) sums[i] += sums[number * (r.outputs + 1) + i];
    const double squares = sums[r.outputs], norm = std::sqrt(squares);
    const double inverse = norm == 0 ? 0 : norm > FLT_MAX ? NAN : 1 / squares;
    r.kets.norms[sample] = norm > FLT_MAX ? NAN : float(norm);
    for (Index i = 0; i < r.outputs; ++i)
        r.result[sample * r.outputs + i] = float(std::clamp(sums[i] * inverse, -1.0, 1.0));
}

inline void forward(const Call& call) {
    const Readout r(call);
    const WorkerScratch memory(r.threads, Block::room(r));
    const Scratch<double> sums(r.in_lanes ? 0 : r.tasks * (r.outputs + 1));
    const Index floats = W * r.size * (r.flips ? 4 + r.qubits : 4);
    parallel_ranges(r.threads, r.tasks, floats, [&](Index begin, Index end, int thread) {
        const Block block(r, memory[thread]);
        for (Index task = begin; task < end; ++task) {
            if (r.in_lanes) read_samples(r, task * W, block);
            else read_block(r, task / r.blocks, task % r.blocks, block, sums + task * (r.outputs + 1));
        }
    });
    parallel_ranges(r.threads, r.in_lanes ? 0 : r.batch, r.blocks * r.outputs, [&](Index begin, Index end, int) {
        for (Index sample = begin; sample < end; ++sample)
            finish(r, sample, sums + sample * r.blocks * (r.outputs + 1));
    });
    if (r.values) copy_bytes(r.values, r.result, r.batch * r.outputs * sizeof(float));
}

// The gradient is 2 (G - <G>) unit(ket) / norm, where G is the sum of the Pauli matrices times their upstream
// gradients. `block.outputs` holds those gradients, and `diagonal` is the part of G - <G> that is the same for every
// vector. This applies the bits that select a vector, and rest(i, total) must apply the others.
template <class Rest>
INLINE void pull_back(const Readout& r, const Block& block, Vec diagonal, const Rest& rest) {
    const auto upstream = [&](int letter, int bit) {
        return r.places[letter] < 0 ? Vec{} : block.outputs[r.output(letter, bit)];
    };
    block.weights[0] = diagonal;
    Complex flips[BLOCK_BITS][2];
    for (int bit = 0; bit < r.vector_bits; ++bit) {
        const Index half = Index(1) << bit;
        const Vec x = upstream(0, r.lane_bits + bit), y = upstream(1, r.lane_bits + bit);
        const Vec z = upstream(2, r.lane_bits + bit);
        for (Index i = 0; i < half; ++i) block.weights[half + i] = block.weights[i] - z, block.weights[i] += z;
        flips[bit][0] = {x, -y}, flips[bit][1] = {x, y};
    }
    const int bits = r.flips ? r.vector_bits : 0;
    for (Index i = 0, size = r.size; i < size; ++i) {
        Complex total = block.ket[i] * block.weights[i];
        for (int bit = 0; bit < bits; ++bit) total = total + flips[bit][i >> bit & 1] * block.ket[i ^ 1 << bit];
        rest(i, total);
    }
}

inline void pull_back_samples(const Readout& r, Index first, const Block& block) {
    const Index count = std::min<Index>(W, r.batch - first);
    const Vec inverses = inverse_of(load(r.kets.norms + first, count));
    load_samples(r, first, count, block), scale_samples(r, inverses, block);
    into_lanes(r.upstream + first * r.outputs, count, r.outputs, block.outputs);
    into_lanes(r.values + first * r.outputs, count, r.outputs, block.values);
    Vec mean = {};
    for (Index i = 0; i < r.outputs; ++i) mean += block.outputs[i] * block.values[i];
    const Vec factors = inverses * 2;
    pull_back(r, block, -mean, [&](Index i, Complex total) {
        if (r.kets.real) block.scratch[i] = total.re * factors;
        else block.scratch[2 * i] = total.re * factors, block.scratch[2 * i + 1] = total.im * factors;
    });
    out_of_lanes(block.scratch, count, r.kets.floats(), r.gradient + first * r.kets.floats());
}

inline void pull_back_block(const Readout& r, Index sample, Index number, const Block& block) {
    const Index first = number << r.block_bits;
    const float inverse = inverse_of(r.kets.norms[sample]), *const upstream = r.upstream + sample * r.outputs;
    for (Index i = 0; i < r.size; ++i) put(block.ket + i, r.kets.at(sample, first + i * W) * inverse);
    float mean = 0;
    for (Index i = 0; i < r.outputs; ++i)
        block.outputs[i] = splat(upstream[i]), mean += upstream[i] * r.values[sample * r.outputs + i];
    const auto at = [&](int letter, int bit) { return r.places[letter] < 0 ? 0 : upstream[r.output(letter, bit)]; };
    Vec diagonal = splat(-mean);
    Complex flips[MOST_BITS];
    for (int bit = 0; bit < r.qubits; ++bit) {
        if (bit >= LANE_BITS && bit < r.block_bits) continue;
        const Vec sign = bit < LANE_BITS ? sign_of_lanes(bit) : splat(first >> bit & 1 ? -1 : 1);
        diagonal += sign * at(2, bit), flips[bit] = {splat(at(0, bit)), sign * -at(1, bit)};
    }
    float* const gradient = r.gradient + sample * r.kets.floats();
    pull_back(r, block, diagonal, [&](Index i, Complex total) {
        const Index place = first + i * W;
        if (r.flips) {
            for (int bit = 0; bit < LANE_BITS; ++bit)
                total = total + flips[bit] * permute(block.ket[i], lane_numbers() ^ (1 << bit));
            for (int bit = r.block_bits; bit < r.qubits; ++bit)
                total = total + flips[bit] * (r.kets.at(sample, place ^ Index(1) << bit) * inverse);
        }
        if (r.kets.real) store(gradient + place, total.re * (2 * inverse));
        else store_complex(gradient + 2 * place, total * (2 * inverse), W);
    });
}

inline void backward(const Call& call) {
    const Readout r(call);
    if (!r.gradient) return;
    const WorkerScratch memory(r.threads, Block::room(r));
    const Index floats = W * r.size * (r.flips ? 4 + 2 * r.qubits : 4);
    parallel_ranges(r.threads, r.tasks, floats, [&](Index begin, Index end, int thread) {
        const Block block(r, memory[thread]);
        for (Index task = begin; task < end; ++task) {
            if (r.in_lanes) pull_back_samples(r, task * W, block);
            else pull_back_block(r, task / r.blocks, task % r.blocks, block);
        }
    });
}
