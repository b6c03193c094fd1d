#include "simd/vec.h"

inline void forward(const Call& call) {
    const float* const values = call.operand("values");
    float* const result = call.buffer("result");
    parallel_ranges(call.threads, call.size("entries"), 0, [&](Index begin, Index end, int) {
        for (Index i = begin; i < end; ++i) result[i] = std::log(values[i]);
    });
}
