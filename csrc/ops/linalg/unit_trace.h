// Runs body(offset, floats, 1 / trace) for each matrix.
template <class Body>
void for_each_matrix(const Call& call, const Body& body) {
    const Index dim = call.size("dim"), floats = 2 * dim * dim;
    const float* const matrices = call.operand("matrices");
    parallel_ranges(call.threads, call.size("batch"), 2 * floats, [&](Index begin, Index end, int) {
        for (Index state = begin; state < end; ++state) {
            double trace = 0;
            for (Index i = 0; i < dim; ++i) trace += matrices[state * floats + 2 * i * (dim + 1)];
            body(state * floats, floats, std::abs(trace) < FLT_MIN ? 0 : float(1 / trace));
        }
    });
}

inline void forward(const Call& call) {
    const float* const matrices = call.operand("matrices");
    float* const result = call.buffer("result");
    for_each_matrix(call, [&](Index at, Index floats, float inverse) {
        scale_floats(matrices + at, inverse, floats, result + at);
    });
}

inline void backward(const Call& call) {
    const float *const matrices = call.operand("matrices"), *const upstream = call.upstream("result");
    float* const gradient = call.gradient("matrices");
    const Index dim = call.size("dim");
    for_each_matrix(call, [&](Index at, Index floats, float inverse) {
        const float along = scaled_dot(matrices + at, inverse, upstream + at, floats);
        scale_floats(upstream + at, inverse, floats, gradient + at);
        for (Index i = at; i < at + floats; i += 2 * (dim + 1)) gradient[i] = (upstream[i] - along) * inverse;
    });
}
