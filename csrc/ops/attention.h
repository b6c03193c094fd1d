// A tile of scores has a row for each key and a lane for each query. So the softmax needs no sums across lanes, and
// keys that do not count are simply left out. The backward pass computes each tile again.
//
// Each token is packed as one line: the planes of its ket, and then its value or its result's gradient. A complex ket
// has the three planes re, im and re + im, whose three real products make the complex one, in both passes.

#include "../panels.h"

constexpr Index QUERIES = 64, KEYS = 48, TILE = QUERIES * KEYS;

enum class Score { dot, real, complex };

// exp(x) for x ≤ 0, to about 1e-7. It is zero well before its products would be subnormal, which is slow.
INLINE Vec decay(Vec x) {
    const float rounder = 12582912 + 127;  // adding it leaves the exponent's bits at the low end
    const Vec shifted = x * 1.44269504f + rounder, doublings = shifted - rounder;
    const Vec r = x - doublings * 0.693359375f + doublings * 2.12194440e-4f;
    const Vec high = ((1.38368463e-3f * r + 8.37481581e-3f) * r + 4.16682251e-2f) * r + 0.166664198f;
    const Vec power = (((high * r + 0.499999911f) * r + 1) * r + 1) * Vec(Bits(shifted) << 23);
    return x < -64 ? Vec{} : power;
}

// The queries or the keys.
struct Side {
    Kets kets;
    float* gradient;
};

struct Attention : Pass {
    explicit Attention(const Call& call) : Pass(call) {}  // an inherited one would lack the instruction set

    const Index positions = call.size("positions"), tokens = call.size("tokens"), features = call.size("second_dim");
    const bool causal = call.size("causal"), real = call.dtype("query") == Dtype::float32;
    const Score score = call.is("score", "dot") ? Score::dot : real ? Score::real : Score::complex;
    const Index dim = call.size("dim") * (score == Score::dot && !real ? 2 : 1);
    const Index planes = score == Score::complex ? 3 : 1, plane = padded(dim), ket = planes * plane;
    // An odd number of cache lines, so that lines spread over the cache's sets.
    const Index line = ket + padded(features), pitch = round_up(line, 16) | 16;

    const Side query = {{call.operand("query"), call.buffer("query_norms"), dim, planes == 1, -1},
                        call.gradient("query")};
    const Side key = {{call.operand("key"), call.buffer("key_norms"), dim, planes == 1}, call.gradient("key")};
    const float *const value = call.operand("value"), *const scale = call.operand("scale");
    const float *const bias = call.operand("bias"), *const upstream = call.upstream("result");
    const bool* const mask = call.operand<bool>("mask");
    float *const result = call.buffer("result"), *const peaks = call.buffer("peaks");
    float *const shares = call.buffer("shares"), *const value_gradient = call.gradient("value");
    float *const scale_gradient = call.gradient("scale"), *const bias_gradient = call.gradient("bias");

    Index floats_touched() const { return (positions * tokens / 32 + positions + tokens) * (line + 32); }
    Index blocks() const { return ceil_div(positions, QUERIES); }
    int threads_of(Engine engine) const {
        return int(std::clamp<Index>(blocks(), 1, threads_for(engine.threads, floats_touched())));
    }

    // `rest` is null, or the rows that follow the kets.
    void pack(const Kets& kets, const float* rest, Index token, float* target) const {
        if (score == Score::dot) {
            RealRows{kets.data, dim}(token, 0, dim, target, nullptr);
        } else {
            if (!call.backward) kets.norms[token] = norm_of(kets.row(token), kets.floats());
            kets(token, 0, dim, target, target + (planes > 1 ? plane : 0));
        }
        for (Index i = 0; planes > 1 && i < plane; i += W)
            store(target + 2 * plane + i, load(target + i) + load(target + plane + i));
        if (rest) RealRows{rest, features}(token, 0, features, target + ket, nullptr);
    }

    // From the gradient of a token's planes to that of its ket.
    void unpack(const Side& side, Index token, const float* source, float* target) const {
        for (Index i = 0; i < dim; i += W) {
            if (planes == 1) {
                store(target + i, load(source + i), dim - i);
                continue;
            }
            const Vec both = load(source + 2 * plane + i), im = (load(source + plane + i) + both) * side.kets.im_sign;
            store_complex(target + 2 * i, {load(source + i) + both, im}, dim - i);
        }
        if (score != Score::dot) side.kets.pull_back(token, target, side.kets.dot(token, target), 1, 0);
    }
};

// Those of one state's keys [first, first + count) that count, packed.
struct Keys {
    const Index first, origin;  // among the state's tokens, and among all
    const Live live;
    const Panel lines;

    Keys(const Attention& a, int threads, Index state, Index first, Index count, float* memory)
        : first(first),
          origin(state * a.tokens + first),
          live(count,
               [&](Index i) {
                   return (!a.mask || a.mask[origin + i]) && (!a.bias || a.bias[origin + i] != -INFINITY) &&
                          (!a.causal || first + i < a.positions);
               }),
          lines{memory, a.pitch} {
        parallel_ranges(threads, live.count, a.line, [&](Index begin, Index end, int) {
            for (Index i = begin; i < end; ++i) a.pack(a.key.kets, a.value, token(i), lines[i]);
        });
    }

    Index token(Index i) const { return origin + live[i]; }
    Index position(Index i) const { return first + live[i]; }
};

// A block of one state's queries, against some keys.
template <Score Kind>
class Block {
  public:
    static Index floats(const Attention& a) { return QUERIES * (a.pitch + 2 * a.line) + 4 * TILE; }

    Block(const Attention& a, const Keys& keys, Index state, Index block, float* memory)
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
        for (Index i = 0; i < count; ++i) a.pack(a.query.kets, a.upstream, origin + i, lines[i]);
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
                    const Vec logit = logit_of(tile, j, lane, score_of(amplitude_at(top + j * lanes)));
                    store(top + j * lanes, logit), peak = logit > peak ? logit : peak;
                }
                for (Index j = 0; j < tile.keys; ++j) {
                    const Vec weight = decay(load(top + j * lanes) - peak);
                    store(top + j * lanes, weight), sum += weight;
                }
                const Vec kept = decay(before - peak);
                peaks[lane / W] = peak, sums[lane / W] = sums[lane / W] * kept + sum;
                if (tile.key == 0 || !any_above(peak - before, 0)) continue;
                for (Index i = 0; i < a.features; ++i) store(totals[i] + lane, load(totals[i] + lane) * kept);
            }
            multiply_panels(a.features, lanes - tile.lane, tile.keys, keys.lines.from(tile.key, a.ket).transposed(),
                            tiles.from(0, tile.lane), totals.from(0, tile.lane), true);
        });
        for (Index lane = 0; lane < lanes; lane += W) {
            store(a.peaks + origin + lane, peaks[lane / W], count - lane);
            store(a.shares + origin + lane, sums[lane / W] == 0 ? Vec{} : 1 / sums[lane / W], count - lane);
        }
        transpose_panel(a.features, lanes, totals, lines);
        for (Index i = 0; i < count; ++i)
            for (Index j = 0; j < a.features; j += W)
                store(a.result + (origin + i) * a.features + j, load(lines[i] + j) * a.shares[origin + i],
                      a.features - j);
    }

    // Adds to the gradients of the keys' lines and biases, and returns that of the scale. Keys after the first add to
    // the queries' gradient too.
    double pull_back(Panel of_keys, float* of_biases) const {
        alignas(64) float means[QUERIES] = {};  // of the weights' gradients, under the weights
        for (Index i = 0; i < count; ++i)
            means[i] = scaled_dot(lines[i] + a.ket, 1, a.result + (origin + i) * a.features, a.features);
        fill_zero(totals.data, a.ket * lanes);
        double of_scale = 0;
        for_each_tile([&](const Tile& tile) {
            const Index width = lanes - tile.lane, seen = count - tile.lane;
            const Panel ours = keys.lines.from(tile.key, 0), target = of_keys.from(tile.key, 0);
            multiply_panels(tile.keys, width, a.features, ours.from(0, a.ket).entries(), columns.from(a.ket, tile.lane),
                            plane_of(tile, 3), false);
            of_scale += differentiate(tile, means, of_biases);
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
        return of_scale;
    }

  private:
    struct Tile {
        Index key, keys;
        Index lane;  // the lanes before it see none of these keys
        float biases[KEYS];
        int hidden[KEYS];  // from how many lanes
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

    static INLINE Vec score_of(Complex z) {
        return Kind == Score::dot ? z.re : Kind == Score::real ? z.re * z.re : z.re * z.re + z.im * z.im;
    }

    INLINE Vec logit_of(const Tile& tile, Index j, Index lane, Vec score) const {
        return lane_numbers() + int(lane) < tile.hidden[j] ? splat(-INFINITY) : score * scale + tile.biases[j];
    }

    // Turns each plane's products into their gradients, and the weights' gradients, in the last, into the weights.
    float differentiate(const Tile& tile, const float* means, float* of_biases) const {
        Vec of_scale = {}, of_bias[KEYS];
        if (of_biases) std::fill_n(of_bias, tile.keys, Vec{});
        const float factor = Kind == Score::dot ? scale : 2 * scale;
        for (Index lane = tile.lane; lane < lanes; lane += W) {
            const Vec share = load(a.shares + origin + lane, count - lane), mean = load(means + lane);
            const Vec peak = share == 0 ? splat(FLT_MAX) : load(a.peaks + origin + lane, count - lane);
            float* place = tiles.data + lane;
            for (Index j = 0, step = lanes; j < tile.keys; ++j, place += step) {
                const Complex z = amplitude_at(place);
                const Vec score = score_of(z), weight = decay(logit_of(tile, j, lane, score) - peak) * share;
                const Vec of_logit = weight * (load(place + 3 * TILE) - mean), pull = of_logit * factor;
                store(place + 3 * TILE, weight), of_scale += of_logit * score;
                if (of_biases) of_bias[j] += of_logit;
                if constexpr (Kind == Score::complex) {
                    const Vec re = pull * z.re, im = pull * z.im;
                    store(place, re - im), store(place + TILE, -re - im), store(place + 2 * TILE, im);
                } else {
                    store(place, Kind == Score::dot ? pull : pull * z.re);
                }
            }
        }
        for (Index j = 0; of_biases && j < tile.keys; ++j) of_biases[tile.key + j] += sum(of_bias[j]);
        return sum(of_scale);
    }

    void write_gradient() const {
        const Index floats = a.query.kets.floats();
        transpose_panel(a.ket, lanes, totals, lines);
        for (Index i = 0; i < count; ++i) {
            float *const target = a.query.gradient + (origin + i) * floats, *const spare = columns.data;
            a.unpack(a.query, origin + i, lines[i], keys.first ? spare : target);
            for (Index j = 0; keys.first && j < floats; j += W)
                store(target + j, load(target + j, floats - j) + load(spare + j), floats - j);
        }
    }

    const Attention& a;
    const Keys& keys;
    const Index first, origin, count, lanes;
    const float scale;
    const Panel tiles, lines, columns, totals;  // the last two have a lane for each query
};

template <Score Kind>
void attend_all(const Attention& a) {
    const Index own = Block<Kind>::floats(a);
    for_each_state(a, a.floats_touched(), own + a.tokens * a.pitch, [&](Index state, Engine engine, float* spare) {
        const int threads = a.threads_of(engine);
        const Keys keys(a, engine.threads, state, 0, a.tokens, spare + own);
        const WorkerScratch others(threads - 1, own);
        parallel(threads, a.blocks(), [&](Index task, int worker) {  // under causality the last take longest
            Block<Kind>(a, keys, state, a.blocks() - 1 - task, worker ? others[worker - 1] : spare).attend();
        });
    });
}

// Sums what each part of the queries has found for the keys, in the order of the parts.
template <class Parts>
void write_keys(const Attention& a, const Keys& keys, Index count, Index biases, int threads, const Parts& part) {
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
            if (a.key.gradient) a.unpack(a.key, token, total, a.key.gradient + token * floats);
            if (a.value_gradient) IntoRealRows{a.value_gradient, a.features}(token, 0, a.features, total + a.ket, {});
            if (a.bias_gradient) a.bias_gradient[token] = part(0)[biases + i];
        }
    });
}

// Keys are taken a span at a time, which bounds the sums that each part of the queries keeps for itself.
template <Score Kind>
void pull_back_all(const Attention& a) {
    const Index longest = std::max<Index>(10 * KEYS, (1 << 17) / a.pitch / KEYS * KEYS);
    const Index span = std::clamp<Index>(a.tokens, 1, longest), biases = span * a.pitch;
    const Index sums = biases + round_up(span, 16), own = sums + Block<Kind>::floats(a);
    for_each_state(a, 3 * a.floats_touched(), own + span * a.pitch, [&](Index state, Engine engine, float* spare) {
        const int threads = a.threads_of(engine);
        const WorkerScratch others(threads - 1, own);
        const auto part = [&](Index index) { return index ? others[int(index) - 1] : spare; };
        std::vector<double> of_scale(threads);
        for (Index first = 0; first == 0 || first < a.tokens; first += span) {
            const Index count = std::min(span, a.tokens - first);
            const Keys keys(a, engine.threads, state, first, count, spare + own);
            parallel(threads, threads, [&](Index index, int) {
                float* const memory = part(index);
                fill_zero(memory, keys.live.count * a.pitch), fill_zero(memory + biases, keys.live.count);
                if (first && !keys.live.count) return;
                for (Index block = (a.causal ? first / QUERIES : 0) + index; block < a.blocks(); block += threads)
                    of_scale[index] += Block<Kind>(a, keys, state, block, memory + sums)
                                           .pull_back({memory, a.pitch}, a.bias_gradient ? memory + biases : nullptr);
            });
            write_keys(a, keys, count, biases, threads, part);
        }
        for (int other = 1; other < threads; ++other) of_scale[0] += of_scale[other];
        if (a.scale_gradient) a.scale_gradient[state] = float(of_scale[0]);
    });
}

template <Score Kind>
void either_pass(const Attention& a) {
    a.call.backward ? pull_back_all<Kind>(a) : attend_all<Kind>(a);
}

inline void forward(const Call& call) {
    const Attention a(call);
    if (a.score == Score::dot) either_pass<Score::dot>(a);
    else a.real ? either_pass<Score::real>(a) : either_pass<Score::complex>(a);
}

inline void backward(const Call& call) { forward(call); }
