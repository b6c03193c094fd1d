// Matrices that follow from their sizes alone. qlayers/ops/tensor/constant.py lists the patterns.
#pragma once

#include "simd/vec.h"

// Each entry has `parts` numbers, and only its real part can be nonzero.
template <class Number>
void fill(const Call& call, Index parts) {
    const Index height = call.size("height"), width = call.size("width");
    Number* const result = call.buffer<Number>("result");
    std::fill_n(result, parts * height * width, Number{});
    if (call.is("pattern", "range")) {
        for (Index i = 0; i < height * width; ++i) result[parts * i] = Number(i);
    } else if (call.is("pattern", "upper")) {
        for (Index i = 0; i < height; ++i)
            for (Index j = i; j < width; ++j) result[parts * (i * width + j)] = j == i ? 1 : 2;
    } else if (call.is("pattern", "identities")) {
        for (Index j = 0; j < std::min(width, height); ++j) {
            const Number entry = Number(1 / std::sqrt(double(ceil_div(height - j, width))));
            for (Index i = j; i < height; i += width) result[parts * (i * width + j)] = entry;
        }
    }
}

inline void forward(const Call& call) {
    const Dtype dtype = call.dtype("result");
    if (dtype == Dtype::int64) return fill<Index>(call, 1);
    if (dtype == Dtype::float64 || dtype == Dtype::complex128) return fill<double>(call, 1 + (dtype != Dtype::float64));
    fill<float>(call, call.floats_per_entry("result"));
}
