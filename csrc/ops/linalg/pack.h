inline void forward(const Call& call) {
    map_matrices(call, call.operand("matrices"), 2, call.buffer("result"), 1, pack_hermitian_part);
}
inline void backward(const Call& call) {
    map_matrices(call, call.upstream("result"), 1, call.gradient("matrices"), 2, unpack);
}
