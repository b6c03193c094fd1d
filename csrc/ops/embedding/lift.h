inline void forward(const Call& call) {
    const Index dim = call.size("dim");
    const float *const rows = call.operand("rows"), shortest = float(call.number("shortest"));
    float* const result = call.buffer("result");
    parallel_ranges(call.threads, call.size("batch"), 2 * dim, [&](Index begin, Index end, int) {
        for (Index row = begin; row < end; ++row)
            copy_bytes(result + row * dim, lifted(rows + row * dim, dim, shortest, result + row * dim), 4 * dim);
    });
}
