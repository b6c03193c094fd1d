// What the Python binding hands to a SIMD level. qlayers/backends/operations.py documents the operations.
#pragma once

#include <cstdint>

#include "jacobi_job.h"

namespace qlayers {

using Index = std::int64_t;

enum class Operation { polar, superpose, density, factored, packed, pair, dense, applied };
enum class Weighting { given, trace, norm };
enum class Dtype { float32, bfloat16, float16, complex64 };

// Contiguous arrays, null where absent. Complex numbers are interleaved floats.
struct Operands {
    void* state;
    void* second;
    const Index* ids;
    float* weights;
    const bool* mask;
    float* vectors;
};

struct Call {
    Operation operation;
    Weighting weighting;
    Dtype dtype;    // of `state` and `second`
    bool bfloat16;  // multiply matrices with AVX-512's bfloat16 instructions
    int threads;
    Index batch, tokens, dim, rows, second_dim;
    Operands in;
    float *result, *norms, *kept;
    const float* upstream;  // null in the forward pass
    Operands gradient;
};

// Each level is the same source, compiled for one instruction set.
namespace baseline { void run(const Call& call); void solve(const jacobi::Job& job, int threads); }
namespace avx2 { void run(const Call& call); void solve(const jacobi::Job& job, int threads); }
namespace avx512 { void run(const Call& call); void solve(const jacobi::Job& job, int threads); }

}  // namespace qlayers
