// The coefficient of each token of a mixture, from the tokens' weights and norms.
#pragma once

#include "kets/mixture.h"

inline void forward(const Call& call) { weigh_all(Weighted(call), call.buffer("result")); }
inline void backward(const Call& call) {
    weigh_all_backward(Weighted(call), call.upstream("result"), call.gradient("norms"));
}
