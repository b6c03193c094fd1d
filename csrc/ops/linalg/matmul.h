// A batch of matrix products, written as an einsum with the letters a (batch), b (rows), c (columns) and d (summed).
#pragma once

#include "binding/pass.h"
#include "gemm/dispatch.h"

// The tensor that a term of the equation describes, as matrices whose rows and columns have the given letters.
inline Matrix matrix_of(const Call& call, const float* data, const char* name, const char* term, const char* letters) {
    const Index *const sizes = call.operand<Index>("sizes"), length = std::strspn(term, "abcd");
    Index steps[4] = {};
    for (Index place = length - 1, step = 1; place >= 0; --place)
        steps[term[place] - 'a'] = step, step *= sizes[term[place] - 'a'];
    const int row = letters[0] - 'a', column = letters[1] - 'a';
    const bool real = call.dtype(name) == Dtype::float32;
    const float im_sign = term[length] == '*' ? -1 : 1;
    return {const_cast<float*>(data), real, sizes[row], sizes[column], steps[0], steps[row], steps[column], im_sign};
}

inline void forward(const Call& call) {
    const char* const equation = call.text("equation");
    const Index *const sizes = call.operand<Index>("sizes"), rows = sizes[1], columns = sizes[2], terms = sizes[3];
    const Matrix a = matrix_of(call, call.operand("first"), "first", equation, "bd");
    const Matrix b = matrix_of(call, call.operand("second"), "second", std::strchr(equation, ',') + 1, "dc");
    const Matrix c = matrix_of(call, call.buffer("result"), "result", std::strchr(equation, '>') + 1, "bc");
    Pass pass(call);
    pass.batch = sizes[0];
    const Index floats = 2 * terms * (rows + columns) + rows * columns * (2 + terms / 8);
    for_each_state(pass, floats, 0,
                   [&](Index index, Engine engine, float*) { multiply(engine, a[index], b[index], c[index]); });
}
