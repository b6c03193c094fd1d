#include "kets/mixture.h"

inline void forward(const Call& call) { weigh_all(Weighted(call), call.buffer("result")); }
inline void backward(const Call& call) { unweigh_all(Weighted(call), call.upstream("result"), call.gradient("norms")); }
