// Products of two mixtures from the inner products of their kets, so that neither matrix is formed.
//
// All arithmetic is real, on interleaved parts. Each complex ket x of the first mixture has two rows, x and ix, whose
// dot products with y are the real and imaginary parts of <x|y>.
#pragma once

#include "binding/pass.h"
#include "gemm/dispatch.h"
#include "gemm/unpacked_rows.h"
#include "kets/kets.h"
#include "kets/mixture.h"
#include "kets/mixture_matrix.h"

// A compact copy of the kets of some states, without padding, and their coefficients. The kets are normalised unless
// the weighting is "length".
class LiveKets {
  public:
    // The memory that the constructor needs, with room for `copies` rows for each ket.
    static Index floats(const Mixture& mixture, Index states, Index copies) {
        const Index tokens = states * mixture.tokens;
        return tokens * copies * AlignedRows::pitch_for(mixture.kets.floats()) + 5 * padded(tokens);
    }

    // Takes the states [state, state + states), with `parts` rows for each ket.
    LiveKets(const Mixture& mixture, Index state, Index states, Index parts, float* memory)
        : mixture_(mixture), state_(state), states_(states), parts_(parts) {
        const Index each = mixture.tokens, room = padded(states * each), floats = mixture.kets.floats();
        coefficients = memory, all_ = memory + room, slopes_ = memory + 2 * room;
        tokens_ = reinterpret_cast<Index*>(memory + 3 * room);
        rows = {memory + 5 * room, 0, floats};
        const bool plain = mixture.by_length, *const mask = mixture.mask;
        for (Index s = 0; !plain && s < states; ++s) {
            if (mixture.call.backward) mixture.weigh(state + s, all_ + s * each);
            else prepare_mixture(mixture, state + s, 1, all_ + s * each);
        }
        const Index first = state * each, pitch = rows.pitch();
        Index live = 0;
        float* row = rows.data;
        for (Index token = first; token < first + states * each; ++token) {
            if (plain ? mask && !mask[token] : mixture.norms[token] == 0) continue;
            const float scale = plain ? 1 : 1 / mixture.norms[token], *const ket = mixture.kets.data + token * floats;
            for (Index i = 0; i < floats; i += W) {
                const Vec value = load(ket + i, floats - i) * scale;
                store(row + i, value);
                if (parts == 2) store(row + pitch + i, times_i(value));
            }
            coefficients[live] = plain ? mixture.weight(token) : all_[token - first];
            tokens_[live++] = token, row += parts * pitch;
        }
        count = live, rows.count = parts * live;
    }

    // Runs body(s, first, end) for each state s, whose kets are [first, end).
    template <class Body>
    INLINE void for_each_state(const Body& body) const {
        for (Index s = 0, first = 0; s < states_; ++s) {
            Index end = count == states_ * mixture_.tokens ? first + mixture_.tokens : first;
            while (end < count && tokens_[end] < (state_ + s + 1) * mixture_.tokens) ++end;
            body(s, first, end);
            first = end;
        }
    }

    bool wanted() const { return mixture_.kets_gradient || mixture_.weights_gradient; }

    // Stores the gradients. Row `parts * l` of `images` is 2 H x_l, for the Hermitian gradient H of x_l's state.
    void pull_back(const AlignedRows& images) const {
        const Index each = mixture_.tokens, first = state_ * each, floats = rows.floats, step = parts_ * rows.pitch();
        float *const gradient = mixture_.kets_gradient, *const of_weights = mixture_.weights_gradient;
        const bool plain = mixture_.by_length;
        if (gradient && count < states_ * each) fill_zero(gradient + first * floats, states_ * each * floats);
        if (of_weights) fill_zero(slopes_, states_ * each);
        for (Index l = 0; l < count; ++l) {
            const Index token = tokens_[l];
            const float *const ket = rows.data + l * step, *const image = images.data + l * step;
            const float along = plain && !of_weights ? 0 : scaled_dot(ket, 1, image, padded(floats));
            slopes_[token - first] = along / 2;
            if (!gradient) continue;
            float* const target = gradient + token * floats;
            const float radial = plain ? 0 : along, gain = coefficients[l] * (plain ? 1 : 1 / mixture_.norms[token]);
            for (Index i = 0; i < floats; i += W)
                store(target + i, (load(image + i) - radial * load(ket + i)) * gain, floats - i);
        }
        if (of_weights && plain) std::copy_n(slopes_, states_ * each, of_weights + first);
        for (Index s = 0; of_weights && !plain && s < states_; ++s)
            mixture_.weigh_backward(state_ + s, all_, mixture_.weigh(state_ + s, all_), slopes_ + s * each);
    }

    Index count;
    AlignedRows rows;
    float* coefficients;

  private:
    const Mixture& mixture_;
    const Index state_, states_, parts_;
    float *all_, *slopes_;  // each token's coefficient, and that coefficient's gradient
    Index* tokens_;
};

// Each state of `first` is paired with `positions` states of `second`.
struct MixturePairs : Pass {
    const Mixture first{call, "first", "tokens", "weights", "mask", "norms", call.size("dim")};
    const Mixture second{call, "second", "other_tokens", "other_weights", "other_mask", "other_norms", first.dim};
    const Index positions, parts = first.kets.real ? 1 : 2;

    MixturePairs(const Call& call, Index positions) : Pass(call), positions(positions) {}

    // The operands and the scratch memory of one state, as `for_each` passes them to its body.
    struct Pair {
        Engine engine;
        Index parts;
        const LiveKets &x, &y;
        float* products;                // [rows of x, kets of y]
        float *shares, *others, *line;  // room for `copies` such matrices, for copies - 1 more, and for one row
        AlignedRows images;             // room for `copies` times the rows of x, or for those of y

        // Fills copy number `copy` of `shares` from `source`. It scales the rows by the coefficients of x if `of_x` is
        // set, and the columns by `of_y` if that is given.
        Matrix weighed(const float* source, Index copy, bool of_x, const float* of_y) const {
            const Index width = y.count, height = x.rows.count;
            for (Index i = 0; i < height; ++i) {
                const float factor = of_x ? x.coefficients[i >> (parts - 1)] : 1;
                for (Index j = 0; j < width; j += W) {
                    const Vec value = load(source + i * width + j, width - j) * factor;
                    store(shares + (copy * height + i) * width + j, of_y ? value * load(of_y + j) : value, width - j);
                }
            }
            return {shares, true, (copy + 1) * height, width, 0, width, 1};
        }

        // Leaves Σ_s c_s y_s <y_s|x> in the first row of each ket x. `of` holds the dot products times c_s.
        AlignedRows through_second(const Matrix& of) const {
            const AlignedRows found = images.part(0, of.rows);
            combine_rows(engine, of, y.rows, found);
            for (Index row = 0; parts == 2 && row < found.count; row += 2) {
                float *const re = found[row], *const im = found[row + 1];
                for (Index i = 0; i < found.floats; i += W) store(re + i, load(re + i) - times_i(load(im + i)));
            }
            return found;
        }
    };

    // Runs body(state, pair) for each state. The forward pass computes the dot products first.
    void for_each(Index copies, Callback<void(Index, const Pair&)> body) const {
        const Index height = parts * first.tokens, width = positions * second.tokens, floats = first.kets.floats();
        const Index of_x = LiveKets::floats(first, 1, parts * copies), of_y = LiveKets::floats(second, positions, 1);
        const Index of_shares = padded((2 * copies - 1) * height * width), of_line = padded(width);
        const Index of_images = std::max(copies * height, width) * AlignedRows::pitch_for(floats);
        const Index work = floats * (2 * (height + width) + height * width / 8);
        float* const products = call.buffer("products");
        const auto run_pair = [&](Index state, Engine engine, float* scratch) {
            const LiveKets x(first, state, 1, parts, scratch),
                y(second, state * positions, positions, 1, scratch + of_x);
            float *const own = products + state * 2 * first.tokens * width, *const shares = scratch + of_x + of_y;
            if (!call.backward) dot_rows(engine, x.rows, y.rows, own);
            float *const others = shares + copies * height * width, *const line = shares + of_shares;
            body(state, {engine, parts, x, y, own, shares, others, line, {line + of_line, 0, floats}});
        };
        for_each_state(*this, work, of_x + of_y + of_shares + of_line + of_images, run_pair);
    }
};
