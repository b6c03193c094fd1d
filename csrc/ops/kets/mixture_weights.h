inline void forward(const Call& call) {
    const Weighted all(call);
    float* const result = call.buffer("result");
    for_each_state(all, 16 * all.tokens, 0,
                   [&](Index state, Engine, float*) { all.weigh(state, result + state * all.tokens); });
}

inline void backward(const Call& call) {
    const Weighted all(call);
    const Index tokens = all.tokens;
    const float* const upstream = call.upstream("result");
    float* const norms_gradient = call.gradient("norms");
    for_each_state(all, 32 * tokens, 2 * tokens, [&](Index state, Engine, float* coefficients) {
        float* const gradients = norms_gradient ? norms_gradient + state * tokens : coefficients + tokens;
        std::copy_n(upstream + state * tokens, tokens, gradients);
        all.unweigh(state, coefficients, all.weigh(state, coefficients), gradients);
    });
}
