// The spectral solver on a GPU. Its team (see workspace.h) is a few threads of one warp, which work on one matrix in
// shared memory.
//
// The template parameter `Warp` supplies the barrier, so that tests can run this same code on host threads.
#pragma once

#ifndef __CUDACC__
#include <math.h>
#endif

#include "eigen/jacobi_job.h"

#define INLINE JACOBI_FUNCTION

namespace jacobi {

#include "eigen/solver.h"

constexpr int kWarp = 32;

template <class Warp>
struct ThreadTeam {
    using Real = double;
    static constexpr bool kDirect = false;
    int rank, size;
    unsigned members;  // the team's lanes of the warp
    long long matrix;

    JACOBI_FUNCTION void sync() const { Warp::sync(members); }
    JACOBI_FUNCTION static bool any(bool condition) { return condition; }
    JACOBI_FUNCTION static double sqrt(double x) { return ::sqrt(x); }
    JACOBI_FUNCTION static double log(double x) { return ::log(x); }
    JACOBI_FUNCTION static double pow(double x, double power) { return ::exp(power * ::log(x)); }

    JACOBI_FUNCTION double load(Array array, long long stride, long long at) const {
        at += matrix * stride;
        return array.is_double ? static_cast<const double*>(array.data)[at] : static_cast<const float*>(array.data)[at];
    }

    JACOBI_FUNCTION Number<double, true> load_pair(Array array, long long stride, long long at) const {
        return {load(array, 2 * stride, 2 * at), load(array, 2 * stride, 2 * at + 1)};
    }

    JACOBI_FUNCTION void store(Array array, long long stride, long long at, double value) const {
        at += matrix * stride;
        if (array.is_double) {
            static_cast<double*>(array.data)[at] = value;
        } else {
            static_cast<float*>(array.data)[at] = float(value);
        }
    }
};

// A block is one warp with at most 36 KB of shared memory, which every GPU has. qlayers/backends/jacobi.py fills this
// in.
struct Launch {
    int team_size, teams;
    unsigned blocks;
};

template <class Warp, bool kComplex>
JACOBI_FUNCTION void run_thread(const Job& job, const Launch& launch, unsigned block, int lane, double* shared) {
    const int size = launch.team_size, team = lane / size;
    const unsigned members = (0xffffffffu >> (kWarp - size)) << (team * size);
    const long long step = (long long)launch.blocks * launch.teams;
    for (long long matrix = (long long)block * launch.teams + team; matrix < job.batch; matrix += step) {
        const ThreadTeam<Warp> threads = {lane % size, size, members, matrix};
        Solver<ThreadTeam<Warp>, kComplex>(job, threads, shared + team * job.workspace()).run();
        threads.sync();  // the next matrix reuses the memory
    }
}

}  // namespace jacobi
