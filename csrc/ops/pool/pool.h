// Each set's weighted sum of the rows that its tokens pick, for sets of equal size.
#pragma once

#include "pool/pool.h"

inline void forward(const Call& call) { Pooling(call, call.size("batch"), nullptr).forward(); }
inline void backward(const Call& call) { Pooling(call, call.size("batch"), nullptr).backward(); }
