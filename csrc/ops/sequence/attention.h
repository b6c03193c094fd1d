// Softmax attention whose scores are overlaps of kets or real dot products. It picks one of two layouts.
#pragma once

#include "sequence/attention.h"
#include "sequence/attention_lanes.h"
#include "sequence/attention_tiles.h"

template <Score Kind>
void run_pass(const Attention& a) {
    if (suits_lanes<Kind>(a)) return pass_in_lanes<Kind>(a);
    a.call.backward ? pull_back_all<Kind>(TiledAttention(a)) : attend_all<Kind>(TiledAttention(a));
}

inline void forward(const Call& call) {
    const Attention a(call);
    if (a.score == Score::dot) run_pass<Score::dot>(a);
    else a.real ? run_pass<Score::real>(a) : run_pass<Score::complex>(a);
}

inline void backward(const Call& call) { forward(call); }
