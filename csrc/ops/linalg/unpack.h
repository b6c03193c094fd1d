inline void forward(const Call& call) {
    map_matrices(call, call.operand("packed"), 1, call.buffer("result"), 2, unpack);
}
inline void backward(const Call& call) {
    map_matrices(call, call.upstream("result"), 2, call.gradient("packed"), 1, pack_hermitian_part);
}
