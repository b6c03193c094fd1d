// The Hermitian part of each matrix. If just one of the operand and the result is real, it is packed as Re + Im.
#pragma once

#include "binding/pass.h"
#include "kets/hermitian.h"

inline void forward(const Call& call) {
    const Index dim = call.size("dim"), square = dim * dim;
    const Index from = call.floats_per_entry("matrices"), to = call.floats_per_entry("result");
    const float* const matrices = call.operand("matrices");
    float* const result = call.buffer("result");
    const auto convert = from == 2 ? (to == 2 ? add_adjoint<true, true> : add_adjoint<true, false>)
                                   : (to == 2 ? add_adjoint<false, true> : add_adjoint<false, false>);
    for_each_state(Pass(call), 3 * square, 0, [&](Index state, Engine engine, float*) {
        convert(engine.threads, matrices + state * square * from, dim, result + state * square * to, 0.5f);
    });
}
