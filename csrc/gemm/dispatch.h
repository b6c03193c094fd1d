// `multiply` picks the kernel for a product of two matrices.
#pragma once

#include "binding/pass.h"
#include "gemm/small.h"

// c = a b, or its real part if c is real.
inline void multiply(Engine engine, const Matrix& a, const Matrix& b, const Matrix& c) {
    if (!c.by_rows() || (c.columns == 1 && c.rows > 1 && c.row_step == 1 && a.by_columns()))
        return multiply(engine, b.transposed(), a.transposed(), c.transposed());
    const Index terms = a.columns, entries = c.rows * c.columns;
    if (!entries) return;
    if (terms == 1 && b.by_rows() && a.real) {  // an outer product, as in the gradient of a dot product
        for (Index i = 0; i < c.rows; ++i)
            for (Index j = 0; j < c.columns; j += W) c.put(i, j, b.at(0, j) * *a.address(i, 0), c.columns - j);
        return;
    }
    // `Gemm` pays through bfloat16, through the 3M method for complex numbers, and by blocking long sums for the cache.
    const bool real = c.real && (a.real || b.real);
    const Index largest_small = engine.bfloat16 || terms > 256 ? 32 : real ? 256 : 64;
    if (std::min({c.rows, c.columns, terms}) <= largest_small) return multiply_small(engine.threads, a, b, c);
    const Matrix left = a.by_rows() ? a : a.transposed(), right = b.by_rows() ? b : b.transposed();
    Gemm(engine, real ? Field::real : Field::complex, c.rows, c.columns, terms)
        .run({left, a.by_rows()}, {right, !b.by_rows()}, c.writer());
}
