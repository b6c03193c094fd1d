inline void mean_with_adjoint(int threads, const float* matrix, Index dim, float* target) {
    add_adjoint(threads, matrix, dim, target, 0.5f);
}

inline void forward(const Call& call) {
    map_matrices(call, call.operand("matrices"), 2, call.buffer("result"), 2, mean_with_adjoint);
}
inline void backward(const Call& call) {
    map_matrices(call, call.upstream("result"), 2, call.gradient("matrices"), 2, mean_with_adjoint);
}
