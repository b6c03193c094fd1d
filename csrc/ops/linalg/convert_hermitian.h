// The Hermitian part of each matrix. A real operand or result is packed as Re + Im.
#pragma once

#include "binding/pass.h"
#include "kets/mixture_matrix.h"

inline void forward(const Call& call) {
    const Index dim = call.size("dim"), square = dim * dim;
    const Index from = call.floats_per_entry("matrices"), to = call.floats_per_entry("result");
    const float* const matrices = call.operand("matrices");
    float* const result = call.buffer("result");
    for_each_state(Pass(call), 3 * square, 0, [&](Index state, Engine engine, float*) {
        const float* const source = matrices + state * square * from;
        float* const target = result + state * square * to;
        if (to == 1) pack_hermitian_part(engine.threads, source, dim, target);
        else if (from == 1) unpack(engine.threads, source, dim, target);
        else add_adjoint(engine.threads, source, dim, target, 0.5f);
    });
}
