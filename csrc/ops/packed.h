inline void forward(const Call& call) {
    const Mixture mixture(call);
    const Measurement all(call);
    float* const matrices = call.buffer("matrices");
    for_each_state(mixture, work_of(mixture), mixture.tokens, [&](Index state, Engine engine, float* spare) {
        const Kets kets = prepare_mixture(mixture, state, engine.threads, spare);
        gram(engine, kets, spare, mixture.tokens, matrices + state * all.dim * all.dim);
    });
    measure_packed(all, Columns(all), {matrices, 0, all.batch});
    all.confine_for(mixture);
}

inline void backward(const Call& call) {
    const Mixture mixture(call);
    const Measurement all(call);
    const Index square = all.dim * all.dim;
    if (all.vectors_gradient)
        pull_back_projectors(all, [&](const auto& body) { body(Packed{call.buffer("matrices"), 0, all.batch}); });
    if (!mixture.kets_gradient && !mixture.weights_gradient) return;
    const Scratch<float> packed(all.batch * square);
    sum_projectors(all, packed, square);
    const auto find_images = [&](Index state, Engine engine, const Kets& kets, float* matrix, float* images) {
        unpack(engine.threads, packed + state * square, all.dim, matrix);
        apply(engine, matrix, 2, kets, mixture.tokens, images);
    };
    pull_back_mixtures(mixture, 2 * square, find_images);
}
