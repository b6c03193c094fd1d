#include "kets/mixture.h"

inline Weighted sets_of(const Call& call) {
    Weighted sets(call);
    sets.cut(call.size("batch"), call.operand<Index>("offsets"));
    return sets;
}

inline void forward(const Call& call) { weigh_all(sets_of(call), call.buffer("result")); }
inline void backward(const Call& call) { unweigh_all(sets_of(call), call.upstream("result"), call.gradient("norms")); }
