inline void forward(const Call& call) {
    const Mixture mixture(call);
    const Measurement all(call);
    float* const matrices = call.buffer("matrices");
    pack_mixtures(mixture, matrices);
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
    pull_back_packed(mixture, packed);
}
