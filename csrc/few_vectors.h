// The factored Born rule for a few vectors. A matrix product would leave most lanes idle and pack every ket three
// times, so each ket is instead dotted with the vectors where it lies.

inline bool has_few_vectors(const Call& call) { return 4 * call.rows <= W && call.dim >= 2 * W; }

// For interleaved floats, Re <v|x> = v·x and Im <v|x> = (iv)·x. Line 2g holds the unit v_g and line 2g + 1 holds i v_g.
struct VectorLines {
    Index pitch;
    Scratch<float> memory;

    VectorLines(const Call& call, const Vectors& vectors)
        : pitch(2 * padded(call.dim) + W), memory(2 * call.rows * pitch) {
        for (Index g = 0; g < call.rows; ++g) {
            const float inverse = inverse_of(vectors.norms[g]);
            for (Index i = 0; i < call.dim; i += W) {
                const Complex v = load_complex(vectors.kets.row(g) + 2 * i, call.dim - i);
                store_complex((*this)[2 * g] + 2 * i, {v.re * inverse, v.im * inverse}, W);
                store_complex((*this)[2 * g + 1] + 2 * i, {-v.im * inverse, v.re * inverse}, W);
            }
        }
    }

    float* operator[](Index line) const { return memory + line * pitch; }
};

inline void few_vectors_forward(const Call& call) {
    const Index tokens = call.tokens, operators = call.rows, floats = 2 * call.dim;
    const Vectors vectors(call);
    const VectorLines lines(call, vectors);
    const Kets kets = tokens_of(call);
    const Scratch<float> squares(call.batch * tokens * operators);
    parallel_ranges(call.threads, call.batch * tokens, (1 + operators) * floats, [&](Index begin, Index end, int) {
        for (Index token = begin; token < end; ++token) {
            const float* const ket = kets.row(token);
            const float inverse =
                inverse_of(kets.norms[token] = call.in.mask && !call.in.mask[token] ? 0 : norm_of(ket, floats));
            for (Index g = 0; g < operators; ++g) {
                Complex products = {};
                for (Index i = 0; inverse != 0 && i < floats; i += W) {
                    const Vec unit = load(ket + i, floats - i) * inverse;
                    products.re += unit * load(lines[2 * g] + i), products.im += unit * load(lines[2 * g + 1] + i);
                }
                const float re = sum(products.re), im = sum(products.im);
                squares[token * operators + g] = re * re + im * im;
                if (call.kept)
                    call.kept[2 * token * operators + g] = re, call.kept[(2 * token + 1) * operators + g] = im;
            }
        }
    });
    for_each_state(call, tokens * (8 + operators), tokens, [&](Index state, Engine, float* coefficients) {
        weigh(call, state, coefficients);
        for (Index g = 0; g < operators; ++g) {
            double total = 0;
            for (Index l = 0; l < tokens; ++l) total += coefficients[l] * squares[(state * tokens + l) * operators + g];
            call.result[state * operators + g] = float(total);
        }
    });
}

inline void few_vectors_backward(const Call& call) {
    const Index tokens = call.tokens, count = call.batch * tokens, operators = call.rows, floats = 2 * call.dim;
    const Vectors vectors(call);
    const VectorLines lines(call, vectors);
    const Kets kets = tokens_of(call);
    const Scratch<float> coefficients(count), norm_gradients(count);
    pull_back_coefficients(call, coefficients, norm_gradients);
    if (!call.gradient.state && !call.gradient.vectors) return;
    const Index bands = threads_for(call.threads, double(count) * floats * (1 + operators)),
                size = 2 * operators * lines.pitch;
    const WorkerScratch sums(int(bands), call.gradient.vectors ? 2 * size : 0);
    parallel(call.threads, bands, [&](Index band, int) {
        RowSum of_lines(sums[int(band)], call.gradient.vectors ? size : 0);
        for (Index token = band * count / bands; token < (band + 1) * count / bands; ++token) {
            float* const gradient =
                call.gradient.state ? static_cast<float*>(call.gradient.state) + token * floats : nullptr;
            const float inverse = inverse_of(kets.norms[token]),
                        coefficient = coefficients[token], *const ket = kets.row(token);
            if (inverse == 0) {
                if (gradient) fill_zero(gradient, floats);
                continue;
            }
            float pulls[W], along = 0;
            for (Index line = 0; line < 2 * operators; ++line) {
                const float amplitude = call.kept[(2 * token + line % 2) * operators + line / 2];
                pulls[line] = 2 * call.upstream[token / tokens * operators + line / 2] * amplitude;
                along += pulls[line] * amplitude;
            }
            for (Index i = 0; i < floats; i += W) {
                const Vec unit = load(ket + i, floats - i) * inverse;
                if (call.gradient.vectors)
                    for (Index line = 0; line < 2 * operators; ++line)
                        add_to(of_lines.group + line * lines.pitch + i, pulls[line] * (coefficient * unit));
                if (!gradient) continue;
                Vec across = -along * unit;
                for (Index line = 0; line < 2 * operators; ++line) across += pulls[line] * load(lines[line] + i);
                store(gradient + i, across * coefficient * inverse + norm_gradients[token] * unit, floats - i);
            }
            of_lines.added();
        }
        of_lines.finish();
    });
    if (!call.gradient.vectors) return;
    for (Index g = 0; g < operators; ++g) {
        for (Index i = 0; i < call.dim; i += W) {
            Complex total = {};
            for (int band = 0; band < bands; ++band) {
                const float* const own = sums[band] + 2 * g * lines.pitch + 2 * i;
                const Complex direct = load_complex(own, W), turned = load_complex(own + lines.pitch, W);
                total.re += direct.re + turned.im, total.im += direct.im - turned.re;
            }
            store_complex(call.gradient.vectors + g * floats + 2 * i, total, call.dim - i);
        }
    }
    vectors.kets.pull_back_all(1, operators, call.gradient.vectors);
}
