// In the order of their dependence.
#include "sequence/attention.h"
#include "sequence/attention_tiles.h"
#include "sequence/attention_lanes.h"

template <Score Kind>
void either_pass(const Attention& a) {
    if (suits_lanes<Kind>(a)) return pass_in_lanes<Kind>(a);
    a.call.backward ? pull_back_all<Kind>(Tiled(a)) : attend_all<Kind>(Tiled(a));
}

inline void forward(const Call& call) {
    const Attention a(call);
    if (a.score == Score::dot) either_pass<Score::dot>(a);
    else a.real ? either_pass<Score::real>(a) : either_pass<Score::complex>(a);
}

inline void backward(const Call& call) { forward(call); }
