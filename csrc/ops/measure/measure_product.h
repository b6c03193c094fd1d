// Reads unit(a) ⊗ unit(b), which is never stored.
struct Kronecker {
    const Kets a, b;
    float *const a_gradient, *const b_gradient;

    explicit Kronecker(const Call& call)
        : a{call.operand("first"), call.buffer("norms"), call.size("first_dim")},
          b{call.operand("second"), a.norms + call.size("batch"), call.size("second_dim")},
          a_gradient(call.gradient("first")),
          b_gradient(call.gradient("second")) {}

    Live live(Index first, Index count) const {
        return {count, [&](Index i) { return a.norms[first + i] != 0 && b.norms[first + i] != 0; }};
    }

    // Runs body(i, j, n, offset, unit a_i, unit b_j...) over vectors of the elements [first, first + count) of a line.
    template <class Body>
    INLINE void for_each_vector(Index line, Index first, Index count, const Body& body) const {
        const float a_scale = inverse_of(a.norms[line]), b_scale = inverse_of(b.norms[line]);
        const float *const a_row = a.row(line), *const b_row = b.row(line);
        for_each_run(first, count, b.dim,
                     [&](Index i, Index j, Index run, Index offset) __attribute__((always_inline)) {
                         const Complex x = {splat(a_row[2 * i] * a_scale), splat(a_row[2 * i + 1] * a_scale)};
                         for (Index k = 0; k < run; k += W) {
                             const Complex y = load_complex(b_row + 2 * (j + k), run - k);
                             body(i, j + k, run - k, offset + k, x, Complex{y.re * b_scale, y.im * b_scale});
                         }
                     });
    }

    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        for_each_vector(line, first, count, [=](Index, Index, Index, Index offset, Complex x, Complex y) {
            store(re + offset, x.re * y.re - x.im * y.im), store(im + offset, x.re * y.im + x.im * y.re);
        });
        store(re + count, Vec{}), store(im + count, Vec{});
    }
};

inline void forward(const Call& call) {
    const Kronecker joint(call);
    const Born born(call, 1, joint.a.dim * joint.b.dim);
    joint.a.find_norms(born.threads, born.batch), joint.b.find_norms(born.threads, born.batch);
    apply_born_rule(born, joint.live(0, born.batch), Field::complex, joint, nullptr);
    born.confine_true_states();
}

// The gradient of the joint kets of rows [begin, end), contracted with each factor as it is computed.
inline void pull_back_factors(const Born& born, const Kronecker& joint, Index begin, Index end) {
    const Index count = end - begin, a_floats = 2 * joint.a.dim, pitch = padded(joint.b.dim) + W;
    const Scratch<float> of_a(count * a_floats), of_b(count * 2 * pitch);
    fill_zero(of_a, count * a_floats), fill_zero(of_b, count * 2 * pitch);
    const auto contract = [&](Index row, Index first, Index n, const float* re, const float* im) {
        float *const a = of_a + row * a_floats, *const b = of_b + row * 2 * pitch;
        Complex total = {};
        joint.for_each_vector(
            begin + row, first, n, [&](Index i, Index j, Index left, Index offset, Complex x, Complex y) {
                const Complex pull = {load(re + offset, left), load(im + offset, left)};
                total.re += pull.re * y.re + pull.im * y.im, total.im += pull.im * y.re - pull.re * y.im;
                add_to(b + j, pull.re * x.re + pull.im * x.im), add_to(b + pitch + j, pull.im * x.re - pull.re * x.im);
                if (left > W) return;
                a[2 * i] += sum(total.re), a[2 * i + 1] += sum(total.im);
                total = Complex{};
            });
    };
    const Live live = joint.live(begin, count);
    const auto pulls = [&](Index row, auto... rest) {
        AmplitudeGradients{born, Field::complex, nullptr, 1}(begin + row, rest...);
    };
    Product(born.engine.alone(), Field::complex, live.count, born.dim, born.operators)
        .run(along_terms(live.only(pulls)), across_terms(born.vectors), live.only(contract));
    if (joint.a_gradient && a_floats) {
        float* const gradient = joint.a_gradient + begin * a_floats;
        copy_bytes(gradient, of_a, count * a_floats * sizeof(float));
        joint.a.from(begin).pull_back_all(1, count, gradient);
    }
    if (joint.b_gradient) {
        float* const gradient = joint.b_gradient + 2 * begin * joint.b.dim;
        for (Index row = 0; row < count; ++row)
            IntoComplexRows{gradient, joint.b.dim}(row, 0, joint.b.dim, of_b + 2 * row * pitch,
                                                   of_b + (2 * row + 1) * pitch);
        joint.b.from(begin).pull_back_all(1, count, gradient);
    }
}

inline void backward(const Call& call) {
    const Kronecker joint(call);
    const Born born(call, 1, joint.a.dim * joint.b.dim);
    if (born.batch && (joint.a_gradient || joint.b_gradient)) {
        const int threads = threads_for(born.threads, double(born.batch) * born.dim * (4 + born.operators / 8));
        const Index band = ceil_div(born.batch, round_up(ceil_div(born.batch, 6 * MC), threads));
        parallel(threads, ceil_div(born.batch, band), [&](Index index, int) {
            pull_back_factors(born, joint, index * band, std::min(born.batch, (index + 1) * band));
        });
    }
    if (born.vectors_gradient) pull_back_vectors(born, joint.live(0, born.batch), Field::complex, joint, nullptr);
}
