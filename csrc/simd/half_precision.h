// Rows of float32, bfloat16 or float16, read and written as float32.
#pragma once

#include "simd/vec.h"

inline Index bytes_of(Dtype dtype) { return dtype == Dtype::complex64 ? 8 : dtype == Dtype::float32 ? 4 : 2; }
inline bool is_half(Dtype dtype) { return bytes_of(dtype) == 2; }

INLINE Vec from_float16(Bits half) {
    const Bits magnitude = (half & 0x7fffu) << 13;
    const Bits subnormal = Bits(Vec(magnitude + (113u << 23)) - 0x1p-14f);
    const Bits finite = select(magnitude < (1u << 23), subnormal, magnitude + (112u << 23));
    return Vec(select(magnitude >= (31u << 23), magnitude | 0x7f800000u, finite) | (half & 0x8000u) << 16);
}

// Both conversions round to nearest, ties to even, as torch does.
INLINE Bits to_float16(Vec value) {
    const Bits magnitude = Bits(absolute(value));
    const Bits subnormal = Bits(Vec(magnitude) + 0.5f) - (126u << 23);
    const Bits normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
    const Bits special = select(magnitude > 0x7f800000u, Bits{} + 0x7e00u, Bits{} + 0x7c00u);
    const Bits finite = select(magnitude < (113u << 23), subnormal, normal);
    return select(magnitude >= (143u << 23), special, finite) | (Bits(value) >> 16 & 0x8000u);
}

INLINE Bits to_bfloat16(Vec value) {
    const Bits bits = Bits(value);
    return select(value != value, Bits{} + 0x7fc0u, (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

// A table with `dim` entries in each row. Null `data` stands for an absent table, on which all methods do nothing.
struct Rows {
    void* data;
    Dtype dtype;
    Index dim;

    char* address(Index row) const { return static_cast<char*>(data) + row * dim * bytes_of(dtype); }

    // Returns the row as float32: in place, or converted into `scratch`, which holds padded(dim) floats.
    const float* read(Index row, float* scratch) const {
        if (!data) return nullptr;
        if (!is_half(dtype)) return reinterpret_cast<const float*>(address(row));
        for (Index i = 0; i < dim; i += W) {
            Halves halves = {};
            if (dim - i >= W) std::memcpy(&halves, address(row) + 2 * i, 2 * W);
            else std::memcpy(&halves, address(row) + 2 * i, 2 * (dim - i));
            const Bits bits = __builtin_convertvector(halves, Bits);
            store(scratch + i, dtype == Dtype::float16 ? from_float16(bits) : Vec(bits << 16));
        }
        return scratch;
    }

    // Returns where to write a row as float32. `commit` then converts it, if the table is in half precision.
    float* draft(Index row, float* scratch) const {
        return !data ? nullptr : is_half(dtype) ? scratch : reinterpret_cast<float*>(address(row));
    }

    void commit(Index row, const float* drafted) const {
        if (!data || !is_half(dtype)) return;
        for (Index i = 0; i < dim; i += W) {
            const Vec value = load(drafted + i, dim - i);
            const Bits bits = dtype == Dtype::float16 ? to_float16(value) : to_bfloat16(value);
            const Halves halves = __builtin_convertvector(bits, Halves);
            if (dim - i >= W) std::memcpy(address(row) + 2 * i, &halves, 2 * W);
            else std::memcpy(address(row) + 2 * i, &halves, 2 * (dim - i));
        }
    }

    void clear(Index row, Index count = 1) const {
        if (data) std::memset(address(row), 0, count * dim * bytes_of(dtype));
    }
};
