inline void forward(const Call& call) { superpose(Superposition(call), Tokens(call, call.size("tokens"))); }

inline void backward(const Call& call) {
    const Superposition sum(call);
    const Index tokens = sum.tokens, dim = sum.dim, pitch = padded(dim);
    const auto pull_back = [&](Index state, const Source& source, float* spare) {
        const Index first = state * tokens;
        const float* const norms = sum.norms + first;
        float *const pull = spare, *const unit = spare + 2 * pitch;
        float *const coefficients = spare + 4 * pitch, *const gradients = coefficients + tokens;
        pull_through_unit(sum, state, pull);
        const double total = sum.weigh(state, coefficients);
        if (sum.by_norm) {  // each norm's gradient depends on every token
            for (Index l = 0; l < tokens; ++l) {
                if (norms[l] != 0) store_unit(source.read(first + l), norms[l], unit);
                gradients[l] = norms[l] == 0 ? 0 : scaled_dot(unit, 1, pull, 2 * dim);
            }
            sum.unweigh(state, coefficients, total, gradients);
        }
        for (Index l = 0; l < tokens; ++l) {
            float along = 0;
            if (norms[l] == 0) source.clear_gradient(first + l);
            else along = source.pull_back(first + l, pull, coefficients[l], norms + l, sum.by_norm ? gradients[l] : 0);
            if (sum.weights_gradient) sum.weights_gradient[first + l] = along;
        }
    };
    for_each_with_source(Tokens(call, tokens), sum.batch, 4 * (tokens + 1) * dim, 4 * pitch + 2 * tokens, pull_back);
}
