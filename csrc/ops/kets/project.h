// Copies complex numbers that lie so many floats apart.
inline void copy_apart(const float* source, Index source_step, Index count, float* target, Index target_step) {
#pragma GCC unroll 4
    for (Index i = 0; i < count; ++i) std::memcpy(target + i * target_step, source + i * source_step, 8);
}

// The amplitudes <v|ψ_r> are one product, with a row for each token and each value of the other subsystems, and a
// column for each vector. So the small matrices are then summed with one vector in each lane.
struct Projection : Pass {
    using Pass::Pass;
    const Index dim = call.size("dim"), inner = call.size("inner"), side = call.size("positions") * inner;
    const Mixture mixture{call, "state", "tokens", "weights", "mask", "norms", side * dim};
    const Kets vectors = {call.operand("vectors"), call.buffer("vector_norms"), dim};
    const Index tokens = mixture.tokens, lines = tokens * side;
    float* const amplitudes = call.buffer("amplitudes");  // [lines, 2, batch]
    const Scratch<float> coefficients{3 * tokens};

    // Where a line starts among the kets. Its entries are `inner` apart.
    Index start_of(Index line) const { return 2 * (line / inner * dim * inner + line % inner); }

    // Reads the lines of the unit kets.
    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        const float scale = inverse_of(mixture.norms[line / side]);
        if (scale == 0) return fill_zero(re, padded(count)), fill_zero(im, padded(count));
        const Index step = 2 * inner;
        const float* const source = mixture.kets.data + start_of(line) + first * step;
        alignas(64) float pairs[2 * 512];
        for (Index done = 0; done < count; done += 512) {
            const Index n = std::min<Index>(512, count - done);
            if (inner > 1) copy_apart(source + done * step, step, n, pairs, 2);
            ComplexRows{inner > 1 ? pairs : source + 2 * done, n, scale, scale}(0, 0, n, re + done, im + done);
        }
    }

    INLINE Complex at(const float* planes, Index line, Index vector) const {
        return {load(planes + 2 * line * batch + vector, batch - vector),
                load(planes + (2 * line + 1) * batch + vector, batch - vector)};
    }
    INLINE void put(float* planes, Index line, Index vector, Complex value, Index count) const {
        store(planes + 2 * line * batch + vector, value.re, count);
        store(planes + (2 * line + 1) * batch + vector, value.im, count);
    }
};

inline void forward(const Call& call) {
    const Projection all(call);
    const Index side = all.side, batch = all.batch;
    float* const result = call.buffer("result");
    prepare_mixture(all.mixture, 0, all.threads, all.coefficients);
    all.vectors.find_norms(all.threads, batch);
    const auto keep = [&](Index line, Index first, Index count, const float* re, const float* im) {
        for (Index i = 0; i < count; i += W)
            all.put(all.amplitudes, line, first + i, {load(re + i), load(im + i)}, count - i);
    };
    Product(all.engine, Field::complex, all.lines, batch, all.dim)
        .run(along_terms(all), along_terms(all.vectors.conjugate()), keep);
    parallel_ranges(all.threads, ceil_div(batch, W), all.lines * side * W, [&](Index begin, Index end, int) {
        for (Index vector = begin * W; vector < end * W; vector += W) {
            for (Index i = 0; i < side; ++i) {
                for (Index j = 0; j <= i; ++j) {
                    Complex total = {};
                    for (Index first = 0; first < all.tokens; first += 256) {  // two levels keep a long sum accurate
                        Complex part = {};
                        for (Index r = first; r < std::min(all.tokens, first + 256); ++r)
                            part = part + all.at(all.amplitudes, r * side + i, vector) * all.coefficients[r] *
                                              conjugate(all.at(all.amplitudes, r * side + j, vector));
                        total = total + part;
                    }
                    for (Index lane = 0; lane < std::min<Index>(W, batch - vector); ++lane) {
                        float* const matrix = result + 2 * (vector + lane) * side * side;
                        const float im = i == j ? 0 : total.im[lane];
                        matrix[2 * (j * side + i)] = matrix[2 * (i * side + j)] = total.re[lane];
                        matrix[2 * (j * side + i) + 1] = -im, matrix[2 * (i * side + j) + 1] = im;
                    }
                }
            }
        }
    });
}

inline void backward(const Call& call) {
    const Projection all(call);
    const Mixture& mixture = all.mixture;
    const Index side = all.side, batch = all.batch;
    const float* const upstream = call.upstream("result");
    // U + U† of each vector, applied to its amplitudes.
    const Scratch<float> pulls(2 * all.lines * batch);
    parallel_ranges(all.threads, ceil_div(batch, W), all.lines * side * W, [&](Index begin, Index end, int) {
        const Scratch<Vec> entries(2 * side * side + W);
        for (Index vector = begin * W; vector < end * W; vector += W) {
            into_lanes(upstream + 2 * vector * side * side, std::min<Index>(W, batch - vector), 2 * side * side,
                       entries);
            for (Index i = 0; i < side; ++i) {
                for (Index j = 0; j <= i; ++j) {
                    Vec *const own = entries + 2 * (i * side + j), *const mirror = entries + 2 * (j * side + i);
                    const Vec re = own[0] + mirror[0], im = own[1] - mirror[1];
                    mirror[0] = own[0] = re, mirror[1] = -im, own[1] = im;
                }
            }
            for (Index r = 0; r < all.tokens; ++r) {
                for (Index i = 0; i < side; ++i) {
                    Complex total = {};
                    for (Index j = 0; j < side; ++j)
                        total = total + Complex{entries[2 * (i * side + j)], entries[2 * (i * side + j) + 1]} *
                                            all.at(all.amplitudes, r * side + j, vector);
                    all.put(pulls, r * side + i, vector, total, batch - vector);
                }
            }
        }
    });
    const auto read_pulls = [&](bool weighed) {
        return [&all, &pulls, weighed](Index line, Index first, Index count, float* re, float* im) {
            const float factor = weighed ? all.coefficients[line / all.side] : 1;
            for (Index i = 0; i < count; i += W) {
                const Complex value = all.at(pulls, line, first + i) * factor;
                store(re + i, value.re), store(im + i, weighed ? -value.im : value.im);
            }
        };
    };
    if (float* const gradient = call.gradient("vectors")) {
        mixture.weigh(0, all.coefficients);
        Product(all.engine, Field::complex, batch, all.dim, all.lines)
            .run(across_terms(read_pulls(true)), across_terms(all), IntoComplexRows{gradient, all.dim});
        all.vectors.pull_back_all(all.threads, batch, gradient);
    }
    if (!mixture.kets_gradient && !mixture.weights_gradient) return;
    const Scratch<float> room(mixture.kets_gradient ? 0 : 2 * all.lines * all.dim);
    float* const images = mixture.kets_gradient ? mixture.kets_gradient : room;
    const auto scatter = [&](Index line, Index first, Index count, const float* re, const float* im) {
        const Index step = 2 * all.inner;
        float* const target = images + all.start_of(line) + first * step;
        alignas(64) float pairs[2 * 512];
        for (Index done = 0; done < count; done += 512) {
            const Index n = std::min<Index>(512, count - done);
            IntoComplexRows{step > 2 ? pairs : target + 2 * done, n}(0, 0, n, re + done, im + done);
            if (step > 2) copy_apart(pairs, 2, n, target + done * step, step);
        }
    };
    Product(all.engine, Field::complex, all.lines, all.dim, batch)
        .run(along_terms(read_pulls(false)), across_terms(all.vectors), scatter);
    mixture.finish(0, images, all.coefficients);
}
