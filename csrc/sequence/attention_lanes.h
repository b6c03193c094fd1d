// Attention over short sequences, with one sequence in each SIMD lane. No lane is idle at any length or dimension, and
// nothing is summed across lanes. The backward pass computes the weights again, so nothing is kept for it.
//
// Complex keys k are followed by i k, so that real dot products give both parts of each amplitude.
#pragma once

#include "kets/kets.h"
#include "sequence/attention.h"
#include "simd/batch_lanes.h"

// A matrix with a vector in each entry.
struct LaneMatrix {
    Vec* data;
    Index row_step, column_step = 1;

    Vec* operator[](Index row) const { return data + row * row_step; }
    LaneMatrix transposed() const { return {data, column_step, row_step}; }
};

// result = left · right, separately in each lane.
inline void multiply_lanes(Index rows, Index columns, Index terms, LaneMatrix left, LaneMatrix right,
                           LaneMatrix result) {
    constexpr int HEIGHT = 4, WIDTH = QLAYERS_REGISTERS / 8;
    for (Index row = 0; row < rows; row += HEIGHT) {
        for (Index column = 0; column < columns; column += WIDTH) {
            const Vec *ours[HEIGHT], *theirs[WIDTH];  // past the edge, the last row or column is repeated
#pragma GCC unroll 4
            for (int i = 0; i < HEIGHT; ++i) ours[i] = left[std::min(row + i, rows - 1)];
#pragma GCC unroll 4
            for (int j = 0; j < WIDTH; ++j) theirs[j] = right.transposed()[std::min(column + j, columns - 1)];
            Vec totals[HEIGHT][WIDTH] = {};
            for (Index term = 0; term < terms; ++term) {
#pragma GCC unroll 4
                for (int i = 0; i < HEIGHT; ++i) {
#pragma GCC unroll 4
                    for (int j = 0; j < WIDTH; ++j)
                        totals[i][j] += ours[i][term * left.column_step] * theirs[j][term * right.row_step];
                }
            }
#pragma GCC unroll 4
            for (int i = 0; i < HEIGHT; ++i) {
#pragma GCC unroll 4
                for (int j = 0; j < WIDTH; ++j)
                    if (row + i < rows && column + j < columns) result[row + i][column + j] = totals[i][j];
            }
        }
    }
}

// Attention for a group of W sequences. The constructor computes the softmax weights.
template <Score Kind>
class LaneAttention {
  public:
    static constexpr Index PARTS = Kind == Score::complex ? 2 : 1;

    // An upper bound on the scratch memory, in vectors.
    static Index vectors(const Attention& a) {
        const Index width = a.query.kets.floats(), keys = PARTS * a.tokens, most = std::max(a.positions, keys);
        return (a.positions + keys + most) * (width + a.features + 2) + 4 * a.positions * a.tokens + 12 * W;
    }

    LaneAttention(const Attention& a, Index first, float* memory)
        : a(a), first(first), count(std::min<Index>(W, a.batch - first)), unused(reinterpret_cast<Vec*>(memory)) {
        for (Index j = 0; j < tokens; ++j) {
            Mask is_live = Mask{} - 1;
            for (Index lane = 0; (a.mask || a.bias) && lane < count; ++lane)
                is_live[lane] = -a.is_live((first + lane) * tokens + j);
            const Mask dead = is_live == 0;
            biases[j] = dead ? splat(-INFINITY) : a.bias ? biases[j] : Vec{};
            if (!lanes_of(dead)) continue;
            for (Index i = 0; i < width; ++i) keys[j][i] = dead ? Vec{} : keys[j][i];
            for (Index i = 0; i < features; ++i) values[j][i] = dead ? Vec{} : values[j][i];
        }
        if (Kind != Score::dot) {
            normalise(queries, positions, query_inverses), normalise(keys, tokens, key_inverses);
        }
        for (Index i = 0; PARTS == 2 && i < tokens * width; i += 2)
            keys[tokens][i] = -keys.data[i + 1], keys[tokens][i + 1] = keys.data[i];
        multiply_lanes(positions, PARTS * tokens, width, queries, keys.transposed(), amplitudes);
        for (Index i = 0; i < positions; ++i) find_weights(i);
    }

    void attend() {
        const LaneMatrix results = take(positions, features);
        multiply_lanes(positions, features, tokens, weights, values, results);
        write(results.data, positions * features, a.result);
    }

    void pull_back() {
        const LaneMatrix upstream = read(a.upstream, positions, features), grads = take(positions, tokens);
        Vec* const scratch = unused;
        multiply_lanes(positions, tokens, features, upstream, values.transposed(), grads);
        Vec of_scale = {};
        std::fill_n(biases, tokens, Vec{});  // from here on they hold their gradients
        for (Index i = 0; i < positions; ++i) {
            Vec mean = {};
            ScaleSums sums = {};
            for (Index j = 0; j < tokens; ++j) mean += weights[i][j] * grads[i][j];
            for (Index j = 0; j < tokens; ++j) {
                const Complex z = amplitude_at(i, j);
                const Vec of_logit = weights[i][j] * (grads[i][j] - mean), grad = of_logit * scale;
                sums.add(of_logit, weights[i][j], score_of<Kind>(z)), biases[j] += of_logit;
                amplitudes[i][j] = Kind == Score::dot ? grad : 2 * grad * z.re;
                if (PARTS == 2) amplitudes[i][tokens + j] = 2 * grad * z.im;
            }
            of_scale += sums.gradient();
        }
        if (a.scale_gradient) store(a.scale_gradient + first, of_scale, count);
        if (a.bias_gradient) write(biases, tokens, a.bias_gradient);
        if (a.value_gradient) {
            multiply_lanes(tokens, features, positions, weights.transposed(), upstream, {scratch, features});
            write(scratch, tokens * features, a.value_gradient);
        }
        if (a.query.gradient) {
            multiply_lanes(positions, width, PARTS * tokens, amplitudes, keys, {scratch, width});
            write_gradient({scratch, width}, queries, positions, query_inverses, a.query.gradient);
        }
        if (a.key.gradient) {
            multiply_lanes(PARTS * tokens, width, positions, amplitudes.transposed(), queries, {scratch, width});
            const Vec* const turned = scratch + tokens * width;
            for (Index i = 0; PARTS == 2 && i < tokens * width; i += 2)
                scratch[i] += turned[i + 1], scratch[i + 1] -= turned[i];
            write_gradient({scratch, width}, keys, tokens, key_inverses, a.key.gradient);
        }
    }

  private:
    LaneMatrix take(Index rows, Index columns) {
        return {std::exchange(unused, unused + padded(rows * columns)), columns};
    }

    // Loads a matrix of each sequence into lanes, with room for `room` times as many rows.
    LaneMatrix read(const float* source, Index rows, Index columns, Index room = 1) {
        const LaneMatrix target = take(room * rows, columns);
        if (source) into_lanes(source + first * rows * columns, count, rows * columns, target.data);
        return target;
    }

    void write(const Vec* source, Index entries, float* target) const {
        out_of_lanes(source, count, entries, target + first * entries);
    }

    void normalise(LaneMatrix kets, Index rows, Vec* inverses) const {
        for (Index row = 0; row < rows; ++row) {
            Vec peak = {}, squares = {};
            for (Index i = 0; i < width; ++i) peak = absolute(kets[row][i]) > peak ? absolute(kets[row][i]) : peak;
            const Vec shrink = peak < FLT_MIN ? Vec{} : 1 / peak;  // unscaled squares could overflow or underflow
            for (Index i = 0; i < width; ++i) kets[row][i] *= shrink, squares += kets[row][i] * kets[row][i];
            const Vec rest = inverse_of(square_root(squares));
            for (Index i = 0; i < width; ++i) kets[row][i] *= rest;
            inverses[row] = shrink * rest;
        }
    }

    INLINE Complex amplitude_at(Index i, Index j) const {
        return {amplitudes[i][j], PARTS == 2 ? amplitudes[i][tokens + j] : Vec{}};
    }

    void find_weights(Index i) const {
        const Index seen = a.causal ? std::min(i + 1, tokens) : tokens;
        Vec *const row = weights[i], peak = splat(-FLT_MAX), total = {};
        for (Index j = 0; j < seen; ++j)
            row[j] = score_of<Kind>(amplitude_at(i, j)) * scale + biases[j], peak = row[j] > peak ? row[j] : peak;
        for (Index j = 0; j < seen; ++j) total += row[j] = softmax_exp(row[j] - peak);
        const Vec share = inverse_of(total);
        for (Index j = 0; j < tokens; ++j) row[j] = j < seen ? row[j] * share : Vec{};
    }

    void write_gradient(LaneMatrix grads, LaneMatrix kets, Index rows, const Vec* inverses, float* target) const {
        for (Index row = 0; Kind != Score::dot && row < rows; ++row) {
            Vec along = {};
            for (Index i = 0; i < width; ++i) along += kets[row][i] * grads[row][i];
            for (Index i = 0; i < width; ++i) grads[row][i] = (grads[row][i] - along * kets[row][i]) * inverses[row];
        }
        write(grads.data, rows * width, target);
    }

    const Attention& a;
    const Index first, count, positions = a.positions, tokens = a.tokens, features = a.features;
    const Index width = a.query.kets.floats();
    const Vec scale = load(a.scale + first, count);
    Vec* unused;
    const LaneMatrix queries = read(a.query.kets.data, positions, width),
                     keys = read(a.key.kets.data, tokens, width, PARTS);
    const LaneMatrix values = read(a.value, tokens, features);
    const LaneMatrix amplitudes = take(positions, PARTS* tokens), weights = take(positions, tokens);
    Vec *const biases = read(a.bias, 1, tokens).data, *const query_inverses = take(1, positions).data;
    Vec* const key_inverses = take(1, tokens).data;
};

// The batch must fill most lanes, a group must fit in the cache, and the sequences must be so small that tiles would be
// mostly overhead or padding.
template <Score Kind>
bool suits_lanes(const Attention& a) {
    if (4 * a.batch < 3 * padded(a.batch) || LaneAttention<Kind>::vectors(a) > 20000) return false;
    const Index widest = std::max(a.dim, a.features);
    return a.positions * a.tokens * widest <= 8000 || widest <= W / 2;
}

template <Score Kind>
void pass_in_lanes(const Attention& a) {
    const Index floats = W * LaneAttention<Kind>::vectors(a), groups = ceil_div(a.batch, W);
    const int threads = threads_for(a.threads, double(groups) * floats);
    const WorkerScratch memory(threads, floats);
    parallel_ranges(threads, groups, floats, [&](Index begin, Index end, int worker) {
        for (Index index = begin; index < end; ++index) {
            LaneAttention<Kind> group(a, index * W, memory[worker]);
            a.call.backward ? group.pull_back() : group.attend();
        }
    });
}
