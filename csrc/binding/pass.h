// `Pass`, the base of most kernels' arguments, and the parallel loop over the states of a batch.
#pragma once

#include "simd/vec.h"

// The threads and the precision that a matrix product may use.
struct Engine {
    int threads;
    bool bfloat16;
    Engine alone() const { return {1, bfloat16}; }
};

// The arguments that every operation has. Each operation derives a struct that reads its own.
struct Pass {
    const Call& call;
    int threads = call.threads;
    Engine engine = {threads, call.bfloat16};
    Index batch = call.size("batch");

    explicit Pass(const Call& call) : call(call) {}
};

// Runs body(state, engine, scratch) for each state of the batch, where a state touches about `floats` floats. States
// run in parallel if there are enough of them. Otherwise they run in turn, and each gets all threads.
inline void for_each_state(const Pass& pass, Index floats, Index scratch_floats,
                           Callback<void(Index, Engine, float*)> body) {
    const bool few = pass.batch == 1 || (pass.batch < 0.8 * round_up(pass.batch, pass.threads) && floats > (1 << 18));
    const Engine engine = few ? pass.engine : pass.engine.alone();
    const int threads = few ? 1 : int(std::min<Index>(pass.threads, pass.batch));
    if (!pass.batch) return;
    const WorkerScratch scratch(threads, scratch_floats);
    parallel_ranges(threads, pass.batch, floats, [&](Index begin, Index end, int worker) {
        for (Index state = begin; state < end; ++state) body(state, engine, scratch[worker]);
    });
}
