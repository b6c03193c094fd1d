// The overlaps of mixtures of short kets, with one state in each SIMD lane. Vectorising along such a ket would mostly
// process padding, and would need a horizontal sum for each dot product.
#pragma once

#include "kets/kets.h"
#include "kets/mixture.h"
#include "overlap/inner_products.h"
#include "simd/batch_lanes.h"

// Zeroes the lanes outside the mask.
INLINE Vec masked(Mask mask, Vec value) { return Vec(Bits(mask) & Bits(value)); }

INLINE Vec dot_in_lanes(const Vec* x, const Vec* y, Index floats) {
    Vec even = {}, odd = {};
    for (Index i = 0; i + 1 < floats; i += 2) even += x[i] * y[i], odd += x[i + 1] * y[i + 1];
    return floats % 2 ? even + x[floats - 1] * y[floats - 1] + odd : even + odd;
}

// Like `LiveKets`, for `count` lanes that each hold `states` states. Padding becomes a zero ket with a coefficient of
// zero.
class KetsInLanes {
  public:
    static Index vectors(const Mixture& mixture, Index states, Index copies) {
        return states * mixture.tokens * (copies * mixture.kets.floats() + 3) + states + 3 * W;
    }

    KetsInLanes(const Mixture& mixture, Index first, Index count, Index states, Vec* memory)
        : tokens(states * mixture.tokens), mixture_(mixture), first_(first * tokens), count_(count), states_(states) {
        const Index floats = mixture.kets.floats(), each = mixture.tokens;
        coefficients = memory, scales_ = coefficients + tokens + W, slopes_ = scales_ + tokens;
        totals_ = slopes_ + tokens + W, rows = totals_ + states;
        into_lanes(mixture.kets.row(first_), count, tokens * floats, rows);
        if (mixture.weights) into_lanes(mixture.weights + first_, count, tokens, coefficients);
        else std::fill_n(coefficients, tokens, splat(1));
        std::fill_n(scales_, tokens, splat(1));
        for (Index l = 0; (mixture.mask || !mixture.by_length) && l < tokens; ++l) {
            Vec* const row = rows + l * floats;
            Mask live = lane_numbers() < int(count);
            for (Index lane = 0; mixture.mask && lane < count; ++lane)
                live[lane] = -int(mixture.mask[first_ + lane * tokens + l]);
            const Vec scale = scales_[l] = masked(live, mixture.by_length ? splat(1) : inverse_norms(l, live));
            for (Index i = 0; i < floats; ++i) row[i] = masked(scale != 0, row[i] * scale);
            coefficients[l] = masked(scale != 0, coefficients[l]);
        }
        for (Index s = 0; mixture.sums_to_one && s < states; ++s) {
            Vec total = {}, *const own = coefficients + s * each;
            for (Index l = 0; l < each; ++l) total += own[l];
            for (Index l = 0; l < each; ++l) own[l] = masked(total != 0, own[l] / total);
            totals_[s] = total;
        }
    }

    bool wanted() const { return mixture_.kets_gradient || mixture_.weights_gradient; }

    // Stores the gradients from the images 2 H x, which it overwrites.
    void pull_back(Vec* images) const {
        const Index floats = mixture_.kets.floats(), each = mixture_.tokens;
        const bool plain = mixture_.by_length;
        float *const gradient = mixture_.kets_gradient, *const of_weights = mixture_.weights_gradient;
        for (Index l = 0; (!plain || mixture_.weights || mixture_.mask) && l < tokens; ++l) {
            const Vec* const ket = rows + l * floats;
            Vec* const image = images + l * floats;
            const Mask live = scales_[l] != 0;
            const Vec along = dot_in_lanes(ket, image, floats), radial = plain ? Vec{} : along;
            const Vec gain = coefficients[l] * scales_[l];
            for (Index i = 0; gradient && i < floats; ++i) image[i] = masked(live, (image[i] - radial * ket[i]) * gain);
            slopes_[l] = masked(live, along * 0.5f);
        }
        if (gradient) out_of_lanes(images, count_, tokens * floats, gradient + first_ * floats);
        if (!of_weights) return;
        for (Index s = 0; mixture_.sums_to_one && s < states_; ++s) {
            // The mean is taken relative to the heaviest token, so that it does not swamp that token's small gradient.
            Vec heaviest = {}, origin = {}, mean = {}, *const slopes = slopes_ + s * each;
            const Vec* const shares = coefficients + s * each;
            for (Index l = 0; l < each; ++l) {
                const Mask heavier = shares[l] > heaviest;
                heaviest = select(heavier, shares[l], heaviest);
                origin = select(heavier, slopes[l], origin);
            }
            for (Index l = 0; l < each; ++l) mean += shares[l] * (slopes[l] -= origin);
            for (Index l = 0; l < each; ++l)
                slopes[l] = masked((scales_[s * each + l] != 0) & (totals_[s] != 0), (slopes[l] - mean) / totals_[s]);
        }
        out_of_lanes(slopes_, count_, tokens, of_weights + first_);
    }

    const Index tokens;
    Vec *rows, *coefficients;

  private:
    Vec inverse_norms(Index l, Mask live) const {
        const Index floats = mixture_.kets.floats();
        const Vec squares = dot_in_lanes(rows + l * floats, rows + l * floats, floats);
        Vec inverses = 1 / square_root(squares);
        for (unsigned odd = lanes_of(live & ~is_accurate(squares)); odd; odd &= odd - 1) {
            const int lane = __builtin_ctz(odd);
            inverses[lane] = inverse_of(norm_of(mixture_.kets.row(first_ + lane * tokens + l), floats));
        }
        return inverses;
    }

    const Mixture& mixture_;
    const Index first_, count_, states_;
    Vec *scales_, *slopes_, *totals_;
};

// result[j, i] = left[i] · right[j], for two rows j at a time. The rows of the result are `pitch` apart.
template <int Height>
void dot_tile_in_lanes(const Vec* left, const Vec* right, Index count, Index floats, Vec* result, Index pitch) {
    for (Index j = 0; j < count; j += 2) {
        const Index next = std::min(j + 1, count - 1);
        Vec upper[Height] = {}, lower[Height] = {};
        for (Index k = 0; k < floats; ++k) {
            const Vec first = right[j * floats + k], second = right[next * floats + k];
#pragma GCC unroll 6
            for (int i = 0; i < Height; ++i)
                upper[i] += left[i * floats + k] * first, lower[i] += left[i * floats + k] * second;
        }
#pragma GCC unroll 6
        for (int i = 0; i < Height; ++i) result[j * pitch + i] = upper[i], result[next * pitch + i] = lower[i];
    }
}

template <int Terms>
void combine_tile_in_lanes(const Vec* shares, const Vec* rows, Index floats, Vec* result, bool add) {
    Vec held[Terms];
#pragma GCC unroll 6
    for (int k = 0; k < Terms; ++k) held[k] = shares[k];
    for (Index i = 0; i < floats; ++i) {
        Vec total = add ? result[i] : Vec{};
#pragma GCC unroll 6
        for (int k = 0; k < Terms; ++k) total += held[k] * rows[k * floats + i];
        result[i] = total;
    }
}

// result[j] = Σ_k share(j, k) rows[k], over at least one term.
template <class Share>
void combine_in_lanes(const Share& share, Index count, const Vec* rows, Index terms, Index floats, Vec* result) {
    static constexpr decltype(&combine_tile_in_lanes<1>) table[] = {combine_tile_in_lanes<1>, combine_tile_in_lanes<2>,
                                                                    combine_tile_in_lanes<3>, combine_tile_in_lanes<4>,
                                                                    combine_tile_in_lanes<5>, combine_tile_in_lanes<6>};
    for (Index first = 0; first < terms; first += 6) {
        const Index some = std::min<Index>(6, terms - first);
        for (Index j = 0; j < count; ++j) {
            Vec shares[6];
            for (Index k = 0; k < some; ++k) shares[k] = share(j, first + k);
            table[some - 1](shares, rows + first * floats, floats, result + j * floats, first > 0);
        }
    }
}

struct MixturePairsInLanes : MixturePairs {
    using MixturePairs::MixturePairs;
    const Index floats = first.kets.floats(), height = parts * first.tokens, width = positions * second.tokens;

    bool is_faster() const {
        return 2 * batch >= W && height && width && floats && floats <= 64 && (height + width) * floats <= 4096 &&
               height * width <= 4096;
    }

    // Runs body(first state, count, x, y, products, scratch) for each group of W states. The products are [kets of y,
    // rows of x], where the rows ix follow all the rows x. Computing them again is cheaper than keeping them for the
    // backward pass.
    template <class Body>
    void for_each_group(const Body& body) const {
        const Index of_x = KetsInLanes::vectors(first, 1, parts), of_y = KetsInLanes::vectors(second, positions, 1);
        const Index of_scratch = positions + std::max(height, width) * floats + 2 * W, groups = ceil_div(batch, W);
        const WorkerScratch memory(int(std::min<Index>(threads, groups)),
                                   W * (of_x + of_y + height * width + of_scratch));
        static constexpr decltype(&dot_tile_in_lanes<1>) table[] = {dot_tile_in_lanes<1>, dot_tile_in_lanes<2>,
                                                                    dot_tile_in_lanes<3>, dot_tile_in_lanes<4>,
                                                                    dot_tile_in_lanes<5>, dot_tile_in_lanes<6>};
        const auto work = [&](Index begin, Index end, int worker) {
            Vec *const own = reinterpret_cast<Vec*>(memory[worker]), *const products = own + of_x + of_y;
            for (Index state = begin * W; state < end * W; state += W) {
                const Index count = std::min<Index>(W, batch - state), half = first.tokens * floats;
                const KetsInLanes x(first, state, count, 1, own), y(second, state, count, positions, own + of_x);
                for (Index i = 0; parts == 2 && i < half; i += 2)
                    x.rows[half + i] = -x.rows[i + 1], x.rows[half + i + 1] = x.rows[i];
                for (Index top = 0; top < height; top += 6)
                    table[std::min<Index>(6, height - top) - 1](x.rows + top * floats, y.rows, width, floats,
                                                                products + top, height);
                body(state, count, x, y, products, products + height * width);
            }
        };
        parallel_ranges(threads, groups, W * floats * (2 * (height + width) + height * width / 8), work);
    }

    void find_overlaps(float* result) const {
        for_each_group([&](Index state, Index count, const KetsInLanes& x, const KetsInLanes& y, const Vec* products,
                           Vec* totals) {
            for (Index position = 0, j = 0; position < positions; ++position) {
                Vec total = {};
                for (; j < (position + 1) * second.tokens; ++j) {
                    Vec own = {};
                    for (Index part = 0; part < parts; ++part)
                        for (Index r = 0; r < x.tokens; ++r, ++products)
                            own += *products * x.coefficients[r] * *products;
                    total += own * y.coefficients[j];
                }
                totals[position] = total;
            }
            out_of_lanes(totals, count, positions, result + state * positions);
        });
    }

    void pull_back(const float* upstream) const {
        for_each_group(
            [&](Index state, Index count, const KetsInLanes& x, const KetsInLanes& y, Vec* products, Vec* grads) {
                Vec* const images = grads + positions + W;
                into_lanes(upstream + state * positions, count, positions, grads);
                const Index half = x.tokens * floats;
                for (Index position = 0, at = 0; position < positions; ++position)
                    for (; at < (position + 1) * second.tokens * height; ++at) products[at] *= 2 * grads[position];
                const auto of_y = [&](Index i, Index j) { return products[j * height + i] * y.coefficients[j]; };
                if (x.wanted()) {
                    combine_in_lanes(of_y, height, y.rows, width, floats, images);
                    for (Index i = 0; parts == 2 && i < half; i += 2)
                        images[i] += images[half + i + 1], images[i + 1] -= images[half + i];
                    x.pull_back(images);
                }
                if (!y.wanted()) return;
                // If the kets are not needed again, their images overwrite them, which saves cache.
                Vec* const others = second.by_length && !second.weights ? y.rows : images;
                const auto of_x = [&](Index j, Index i) {
                    return products[j * height + i] * x.coefficients[i < x.tokens ? i : i - x.tokens];
                };
                combine_in_lanes(of_x, width, x.rows, height, floats, others);
                y.pull_back(others);
            });
    }
};
