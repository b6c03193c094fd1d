// `pool` for sets of any size, which start at the given offsets.
#pragma once

#include "pool/pool.h"

inline Pooling segments(const Call& call) { return {call, call.size("batch"), call.operand<Index>("offsets")}; }

inline void forward(const Call& call) { segments(call).forward(); }
inline void backward(const Call& call) { segments(call).backward(); }
