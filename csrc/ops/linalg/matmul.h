// An operand, or with `gradient` its gradient, which is null if it is not wanted.
inline Matrix matrix_of(const Call& call, const char* name, const char* rows, const char* columns, bool gradient) {
    const Call::Layout layout = call.layout(name, gradient);
    return {gradient ? call.gradient(name) : const_cast<float*>(call.operand(name)),
            call.dtype(name) == Dtype::float32,
            call.size(rows),
            call.size(columns),
            layout.steps[0],
            layout.steps[1],
            layout.steps[2],
            layout.conjugated ? -1.f : 1.f};
}

inline Matrix result_of(const Call& call, const float* data) {
    const Index rows = call.size("rows"), columns = call.size("columns");
    return {const_cast<float*>(data), call.dtype("left") == Dtype::float32, rows, columns, rows * columns, columns, 1};
}

inline void forward(const Call& call) {
    multiply_each(Pass(call), matrix_of(call, "left", "rows", "terms", false),
                  matrix_of(call, "right", "terms", "columns", false), result_of(call, call.buffer("result")));
}

inline void backward(const Call& call) {
    const Matrix upstream = result_of(call, call.upstream("result"));
    if (call.gradient("left"))
        multiply_each(Pass(call), upstream, matrix_of(call, "right", "terms", "columns", false).adjoint(),
                      matrix_of(call, "left", "rows", "terms", true));
    if (call.gradient("right"))
        multiply_each(Pass(call), matrix_of(call, "left", "rows", "terms", false).adjoint(), upstream,
                      matrix_of(call, "right", "terms", "columns", true));
}
