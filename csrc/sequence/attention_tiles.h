// Attention with an online softmax, one tile of scores at a time, as in FlashAttention.
//
// A tile has a row for each key and a lane for each query. So the softmax needs no sums across lanes, and masked keys
// are simply left out. The backward pass computes each tile again.
//
// Each token is packed as one line: the planes of its ket, and then its value or the gradient of its result. A complex
// ket has the three planes re, im and re + im, whose three real products give the complex one in both passes.
#pragma once

#include "binding/pass.h"
#include "gemm/blocked.h"
#include "gemm/unpacked_panels.h"
#include "kets/kets.h"
#include "sequence/attention.h"

constexpr Index QUERIES = 64, KEYS = 48, TILE = QUERIES * KEYS;

struct TiledAttention : Attention {
    explicit TiledAttention(const Attention& attention) : Attention(attention) {}

    const Index planes = score == Score::complex ? 3 : 1, plane = padded(dim), ket = planes * plane;
    // The pitch is an odd number of cache lines, so that the lines spread over the cache sets.
    const Index line = ket + padded(features), pitch = round_up(line, 16) | 16;
    float *const peaks = call.buffer("peaks"), *const shares = call.buffer("shares");

    Index floats_touched() const { return (positions * tokens / 32 + positions + tokens) * (line + 32); }
    Index blocks() const { return ceil_div(positions, QUERIES); }
    int threads_of(Engine engine) const {
        return int(std::clamp<Index>(blocks(), 1, threads_for(engine.threads, floats_touched())));
    }

    // Packs the tokens token_of(i) into the lines [begin, end). `rest` is null, or holds the rows that follow the kets.
    template <class Tokens>
    void pack(const Kets kets, const float* rest, Index begin, Index end, const Tokens& token_of, Panel lines) const {
        for (Index i = begin; score != Score::dot && !call.backward && i < end; ++i)
            kets.norms[token_of(i)] = norm_of(kets.row(token_of(i)), kets.floats());
        for (Index i = begin; i < end; ++i) {
            const Index token = token_of(i);
            const float inverse = score == Score::dot ? 1 : inverse_of(kets.norms[token]);
            float* const target = lines[i];
            for (Index j = 0; j < dim; j += W) {
                const Complex z = kets.at(token, j);
                const Vec re = z.re * inverse, im = z.im * (inverse * kets.im_sign);
                store(target + j, re);
                if (!kets.real) store(target + plane + j, im), store(target + 2 * plane + j, re + im);
            }
            for (Index j = 0; rest && j < features; j += W)
                store(target + ket + j, load(rest + token * features + j, features - j));
        }
    }

    // Computes the gradient of a token's ket from its planes, `unit`, and their gradient.
    INLINE void unpack(const Kets& kets, Index token, const float* unit, const float* grad, float* target) const {
        float along = 0, inverse = 1;
        if (score != Score::dot) {
            Vec total = {};
            for (Index j = 0; j < ket; j += W) total += load(unit + j) * load(grad + j);
            along = sum(total), inverse = inverse_of(kets.norms[token]);
        }
        for (Index j = 0; j < dim; j += W) {
            const Vec re = load(grad + j) - along * load(unit + j);
            if (kets.real) {
                store(target + j, re * inverse, dim - j);
                continue;
            }
            const Vec both = load(grad + 2 * plane + j), im = load(grad + plane + j) - along * load(unit + plane + j);
            store_complex(target + 2 * j, {(re + both) * inverse, (im + both) * (inverse * kets.im_sign)}, dim - j);
        }
    }
};

// The unmasked keys among one state's keys [first, first + count), packed.
struct PackedKeys {
    const Index first, origin;  // the first key's index in its state, and in the whole batch
    const LiveTokens live;
    const Panel lines;

    PackedKeys(const TiledAttention& a, int threads, Index state, Index first, Index count, float* memory)
        : first(first),
          origin(state * a.tokens + first),
          live(count, [&](Index i) { return a.is_live(origin + i) && (!a.causal || first + i < a.positions); }),
          lines{memory, a.pitch} {
        parallel_ranges(threads, live.count, a.line, [&](Index begin, Index end, int) {
            a.pack(a.key.kets, a.value, begin, end, [&](Index i) { return token(i); }, lines);
        });
    }

    Index token(Index i) const { return origin + live[i]; }
    Index position(Index i) const { return first + live[i]; }
};

// Attention from a block of one state's queries to some of its keys.
template <Score Kind>
class QueryBlock {
  public:
    static Index floats(const TiledAttention& a) { return QUERIES * (a.pitch + 2 * a.line) + 4 * TILE; }

    QueryBlock(const TiledAttention& a, const PackedKeys& keys, Index state, Index block, float* memory)
        : a(a),
          keys(keys),
          first(block * QUERIES),
          origin(state * a.positions + first),
          count(std::min(QUERIES, a.positions - first)),
          lanes(padded(count)),
          scale(a.scale[state]),
          tiles{memory, lanes},
          lines{memory + 4 * TILE, a.pitch},
          columns{lines[lanes], lanes},
          totals{columns[a.line], lanes} {
        a.pack(a.query.kets, a.upstream, 0, count, [&](Index i) { return origin + i; }, lines);
        transpose_panel(count, a.upstream ? a.line : a.ket, lines, columns);
    }

    void attend() const {
        Vec peaks[QUERIES / W], sums[QUERIES / W] = {};
        std::fill_n(peaks, QUERIES / W, splat(-FLT_MAX));
        fill_zero(totals.data, padded(a.features) * lanes);
        for_each_tile([&](const Tile& tile) {
            for (Index lane = tile.lane; lane < lanes; lane += W) {
                float* const top = tiles.data + lane;
                const Vec before = peaks[lane / W];
                Vec peak = before, sum = {};
                for (Index j = 0; j < tile.keys; ++j) {
                    const Vec logit = logit_of(tile, j, lane, score_of<Kind>(amplitude_at(top + j * lanes)));
                    store(top + j * lanes, logit), peak = logit > peak ? logit : peak;
                }
                for (Index j = 0; j < tile.keys; ++j) {
                    const Vec weight = softmax_exp(load(top + j * lanes) - peak);
                    store(top + j * lanes, weight), sum += weight;
                }
                const Vec kept = softmax_exp(before - peak);
                peaks[lane / W] = peak, sums[lane / W] = sums[lane / W] * kept + sum;
                if (tile.key == 0 || !any_above(peak - before, 0)) continue;
                for (Index i = 0; i < a.features; ++i) store(totals[i] + lane, load(totals[i] + lane) * kept);
            }
            multiply_panels(a.features, lanes - tile.lane, tile.keys, keys.lines.from(tile.key, a.ket).transposed(),
                            tiles.from(0, tile.lane), totals.from(0, tile.lane), true);
        });
        for (Index lane = 0; lane < lanes; lane += W) {
            store(a.peaks + origin + lane, peaks[lane / W], count - lane);
            store(a.shares + origin + lane, inverse_of(sums[lane / W]), count - lane);
        }
        transpose_panel(a.features, lanes, totals, lines);
        for (Index i = 0; i < count; ++i)
            for (Index j = 0; j < a.features; j += W)
                store(a.result + (origin + i) * a.features + j, load(lines[i] + j) * a.shares[origin + i],
                      a.features - j);
    }

    // Adds to the gradients of the keys' lines, of their biases and of the scale. The first span of keys sets the
    // gradient of the queries, and later spans add to it.
    void pull_back(Panel of_keys, float* of_biases, ScaleSums* of_scale) const {
        // For each query, this is the weighted mean of its weights' gradients. It is summed in the same order as those
        // gradients, so the two cancel exactly if there is only one key.
        alignas(64) float means[QUERIES];
        transpose_panel(count, a.features, {a.result + origin * a.features, a.features}, totals);
        for (Index lane = 0; lane < lanes; lane += W) {
            Vec mean = {};
            for (Index start = 0; start < a.features; start += DEPTH) {
                Vec part = {};
                for (Index i = start; i < std::min(a.features, start + DEPTH); ++i)
                    part += load(totals[i] + lane) * load(columns[a.ket + i] + lane);
                mean += part;
            }
            store(means + lane, mean);
        }
        fill_zero(totals.data, a.ket * lanes);
        for_each_tile([&](const Tile& tile) {
            const Index width = lanes - tile.lane, seen = count - tile.lane;
            const Panel ours = keys.lines.from(tile.key, 0), target = of_keys.from(tile.key, 0);
            multiply_panels(tile.keys, width, a.features, ours.from(0, a.ket).entries(), columns.from(a.ket, tile.lane),
                            plane_of(tile, 3), false);
            differentiate(tile, means, of_biases, of_scale ? of_scale + first / W : nullptr);
            if (a.value_gradient)
                multiply_panels(tile.keys, a.features, seen, plane_of(tile, 3).entries(), lines.from(tile.lane, a.ket),
                                target.from(0, a.ket), true);
            for (Index p = 0, at = 0; p < a.planes; ++p, at += a.plane) {
                if (a.query.gradient)
                    multiply_panels(a.dim, width, tile.keys, ours.from(0, at).transposed(), plane_of(tile, p),
                                    totals.from(at, tile.lane), true);
                if (a.key.gradient)
                    multiply_panels(tile.keys, a.dim, seen, plane_of(tile, p).entries(), lines.from(tile.lane, at),
                                    target.from(0, at), true);
            }
        });
        if (a.query.gradient) write_gradient();
    }

  private:
    struct Tile {
        Index key, keys;
        Index lane;  // under a causal mask, earlier lanes see none of these keys
        float biases[KEYS];
        int hidden[KEYS];  // the number of leading lanes that cannot see each key
    };

    Panel plane_of(const Tile& tile, Index p) const { return {tiles.data + p * TILE + tile.lane, lanes}; }

    // Runs the body on each tile, with the products of its planes in `tiles`.
    template <class Body>
    INLINE void for_each_tile(const Body& body) const {
        for (Index key = 0;; key += KEYS) {
            Tile tile;
            Index j = 0;
            for (; j < KEYS && key + j < keys.live.count; ++j) {
                const Index hidden = a.causal ? std::max<Index>(keys.position(key + j) - first, 0) : 0;
                if (hidden >= count) break;
                tile.hidden[j] = int(hidden), tile.biases[j] = a.bias ? a.bias[keys.token(key + j)] : 0;
            }
            if (j == 0) return;
            tile.key = key, tile.keys = j, tile.lane = tile.hidden[0] / W * W;
            for (Index p = 0; p < a.planes; ++p)
                multiply_panels(tile.keys, lanes - tile.lane, a.dim, keys.lines.from(key, p * a.plane).entries(),
                                columns.from(p * a.plane, tile.lane), plane_of(tile, p), false);
            body(tile);
        }
    }

    static INLINE Complex amplitude_at(const float* place) {
        if (Kind != Score::complex) return {load(place), Vec{}};
        const Vec reals = load(place), imaginaries = load(place + TILE);
        return {reals - imaginaries, load(place + 2 * TILE) - reals - imaginaries};
    }

    INLINE Vec logit_of(const Tile& tile, Index j, Index lane, Vec score) const {
        return lane_numbers() + int(lane) < tile.hidden[j] ? splat(-INFINITY) : score * scale + tile.biases[j];
    }

    // Overwrites each plane's products with their gradients. The last plane holds the weights' gradients, and is
    // overwritten with the weights.
    void differentiate(const Tile& tile, const float* means, float* of_biases, ScaleSums* of_scale) const {
        Vec of_bias[KEYS];
        if (of_biases) std::fill_n(of_bias, tile.keys, Vec{});
        const float factor = Kind == Score::dot ? scale : 2 * scale;
        for (Index lane = tile.lane; lane < lanes; lane += W) {
            const Vec share = load(a.shares + origin + lane, count - lane), mean = load(means + lane);
            const Vec peak = share == 0 ? splat(FLT_MAX) : load(a.peaks + origin + lane, count - lane);
            ScaleSums sums = {};
            float* place = tiles.data + lane;
            for (Index j = 0, step = lanes; j < tile.keys; ++j, place += step) {
                const Complex z = amplitude_at(place);
                const Vec score = score_of<Kind>(z),
                          weight = softmax_exp(logit_of(tile, j, lane, score) - peak) * share;
                const Vec of_logit = weight * (load(place + 3 * TILE) - mean), grad = of_logit * factor;
                store(place + 3 * TILE, weight);
                if (of_scale) sums.add(of_logit, weight, score);
                if (of_biases) of_bias[j] += of_logit;
                if constexpr (Kind == Score::complex) {
                    const Vec re = grad * z.re, im = grad * z.im;
                    store(place, re - im), store(place + TILE, -re - im), store(place + 2 * TILE, im);
                } else {
                    store(place, Kind == Score::dot ? grad : grad * z.re);
                }
            }
            if (of_scale) of_scale[lane / W].add(sums);
        }
        for (Index j = 0; of_biases && j < tile.keys; ++j) of_biases[tile.key + j] += sum(of_bias[j]);
    }

    void write_gradient() const {
        const Index floats = a.query.kets.floats();
        const Panel grads = {columns.data, a.ket};
        transpose_panel(a.ket, lanes, totals, grads);
        for (Index i = 0; i < count; ++i) {
            float *const target = a.query.gradient + (origin + i) * floats, *const scratch = totals.data;
            a.unpack(a.query.kets, origin + i, lines[i], grads[i], keys.first ? scratch : target);
            for (Index j = 0; keys.first && j < floats; j += W)
                add_to(target + j, load(scratch + j, floats - j), floats - j);
        }
    }

    const TiledAttention& a;
    const PackedKeys& keys;
    const Index first, origin, count, lanes;
    const float scale;
    const Panel tiles, lines, columns, totals;  // the last two have a lane for each query
};

template <Score Kind>
void attend_all(const TiledAttention& a) {
    const Index own = QueryBlock<Kind>::floats(a);
    for_each_state(a, a.floats_touched(), own + a.tokens * a.pitch, [&](Index state, Engine engine, float* scratch) {
        const int threads = a.threads_of(engine);
        const PackedKeys keys(a, engine.threads, state, 0, a.tokens, scratch + own);
        const WorkerScratch others(threads - 1, own);
        parallel(threads, a.blocks(), [&](Index task, int worker) {  // with a causal mask the last blocks are slowest
            QueryBlock<Kind>(a, keys, state, a.blocks() - 1 - task, worker ? others[worker - 1] : scratch).attend();
        });
    });
}

// Each thread has summed the keys' gradients over its own queries. This adds those sums in a fixed order.
template <class Parts>
void write_keys(const TiledAttention& a, const PackedKeys& keys, Index count, Index biases, int threads,
                const Parts& part) {
    const Index floats = a.key.kets.floats();
    if (keys.live.count < count) {
        if (a.key.gradient) fill_zero(a.key.gradient + keys.origin * floats, count * floats);
        if (a.value_gradient) fill_zero(a.value_gradient + keys.origin * a.features, count * a.features);
        if (a.bias_gradient) fill_zero(a.bias_gradient + keys.origin, count);
    }
    parallel_ranges(threads, keys.live.count, threads * a.line, [&](Index begin, Index end, int) {
        for (Index i = begin; i < end; ++i) {
            const Index token = keys.token(i);
            float* const total = part(0) + i * a.pitch;
            for (int other = 1; other < threads; ++other) {
                for (Index j = 0; j < a.line; j += W) add_to(total + j, load(part(other) + i * a.pitch + j));
                part(0)[biases + i] += part(other)[biases + i];
            }
            if (a.key.gradient) a.unpack(a.key.kets, token, keys.lines[i], total, a.key.gradient + token * floats);
            if (a.value_gradient) IntoRealRows{a.value_gradient, a.features}(token, 0, a.features, total + a.ket, {});
            if (a.bias_gradient) a.bias_gradient[token] = part(0)[biases + i];
        }
    });
}

// Keys are taken one span at a time, which bounds the memory of each thread's sums.
template <Score Kind>
void pull_back_all(const TiledAttention& a) {
    const Index longest = std::max<Index>(10 * KEYS, (1 << 17) / a.pitch / KEYS * KEYS);
    const Index span = std::clamp<Index>(a.tokens, 1, longest), biases = span * a.pitch;
    const Index sums = biases + round_up(span, 16), own = sums + QueryBlock<Kind>::floats(a);
    for_each_state(a, 3 * a.floats_touched(), own + span * a.pitch, [&](Index state, Engine engine, float* scratch) {
        const int threads = a.threads_of(engine);
        const WorkerScratch others(threads - 1, own);
        const auto part = [&](Index index) { return index ? others[int(index) - 1] : scratch; };
        const Index vectors = a.scale_gradient ? ceil_div(a.positions, W) : 0;
        const Scratch<ScaleSums> of_scale(vectors);
        for (Index i = 0; i < vectors; ++i) of_scale[i] = ScaleSums{};
        for (Index first = 0; first == 0 || first < a.tokens; first += span) {
            const Index count = std::min(span, a.tokens - first);
            const PackedKeys keys(a, engine.threads, state, first, count, scratch + own);
            parallel(threads, threads, [&](Index index, int) {
                float* const memory = part(index);
                fill_zero(memory, keys.live.count * a.pitch), fill_zero(memory + biases, keys.live.count);
                if (first && !keys.live.count) return;
                for (Index block = (a.causal ? first / QUERIES : 0) + index; block < a.blocks(); block += threads)
                    QueryBlock<Kind>(a, keys, state, block, memory + sums)
                        .pull_back({memory, a.pitch}, a.bias_gradient ? memory + biases : nullptr, of_scale);
            });
            write_keys(a, keys, count, biases, threads, part);
        }
        double total = 0;
        for (Index i = 0; i < vectors; ++i) total += sum(of_scale[i].gradient());
        if (a.scale_gradient) a.scale_gradient[state] = float(total);
    });
}
