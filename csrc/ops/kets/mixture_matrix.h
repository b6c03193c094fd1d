inline void forward(const Call& call) {
    const Mixture mixture(call);
    float* const result = call.buffer("result");
    if (call.is("dtype", "float32")) return pack_mixtures(mixture, result);
    const Index tokens = mixture.tokens, dim = mixture.dim, packed = packed_floats(tokens, dim);
    for_each_state(mixture, work_of(mixture), packed + tokens, [&](Index state, Engine engine, float* spare) {
        const Kets kets = prepare_mixture(mixture, state, engine.threads, spare + packed);
        outer_sum(engine, kets, spare + packed, tokens, spare, result + 2 * state * dim * dim);
    });
}

inline void backward(const Call& call) {
    const Mixture mixture(call);
    const float* const upstream = call.upstream("result");
    if (call.is("dtype", "float32")) return pull_back_packed(mixture, upstream);
    const Index tokens = mixture.tokens, dim = mixture.dim;
    const auto find_images = [&](Index state, Engine engine, const Kets& kets, float* spare, float* images) {
        apply_with_adjoint(engine, upstream + 2 * state * dim * dim, 1, kets, tokens, spare, images);
    };
    pull_back_mixtures(mixture, 2 * packed_floats(tokens, dim), find_images);
}
