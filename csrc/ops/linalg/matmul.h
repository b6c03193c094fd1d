// A batch of matrix products, written as an einsum with the letters a (batch), b (rows), c (columns) and d (summed).
#pragma once

#include "binding/pass.h"
#include "gemm/dispatch.h"

// The operand that a term of the equation describes, as [rows, columns]. `row` is the letter of its rows.
inline Matrix matrix_of(const Call& call, const char* name, const char* term, char row, Index rows, Index columns) {
    const bool batched = *term == 'a', by_rows = term[batched] == row;
    return {const_cast<float*>(call.operand(name)),
            call.dtype(name) == Dtype::float32,
            rows,
            columns,
            batched ? rows * columns : 0,
            by_rows ? columns : 1,
            by_rows ? 1 : rows,
            term[batched + 2] == '*' ? -1.f : 1.f};
}

inline void forward(const Call& call) {
    const char* const equation = call.text("equation");
    const Index *const sizes = call.operand<Index>("sizes"), rows = sizes[1], columns = sizes[2], terms = sizes[3];
    const Matrix a = matrix_of(call, "first", equation, 'b', rows, terms);
    const Matrix b = matrix_of(call, "second", std::strchr(equation, ',') + 1, 'd', terms, columns);
    const Matrix c = {
        call.buffer("result"), call.dtype("result") == Dtype::float32, rows, columns, rows * columns, columns, 1};
    Pass pass(call);
    pass.batch = sizes[0];
    const Index floats = 2 * terms * (rows + columns) + rows * columns * (2 + terms / 8);
    for_each_state(pass, floats, 0,
                   [&](Index index, Engine engine, float*) { multiply(engine, a[index], b[index], c[index]); });
}
