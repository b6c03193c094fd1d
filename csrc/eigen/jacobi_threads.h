// The Jacobi solver's team on a GPU: a few threads of one warp share one matrix, in shared memory.
//
// Warp supplies the barrier, so that a host program can run this very code on its own threads.

#include <math.h>

#include "eigen/jacobi_job.h"

namespace jacobi {

#include "eigen/jacobi.h"

constexpr int kWarp = 32;

template <class Warp>
struct Threads {
    using Real = double;
    int rank, size;
    unsigned members;  // the team's lanes of the warp
    bool is_double;
    long long matrix;

    JACOBI_FUNCTION void sync() const { Warp::sync(members); }
    JACOBI_FUNCTION bool solve_directly(int, int, double*, double*, double) const { return false; }
    JACOBI_FUNCTION static bool any(bool condition) { return condition; }
    JACOBI_FUNCTION static double sqrt(double x) { return ::sqrt(x); }
    JACOBI_FUNCTION static double log(double x) { return ::log(x); }

    JACOBI_FUNCTION void load(const void* base, long long stride, long long at, double& re, double& im) const {
        at = 2 * (matrix * stride + at);
        re = is_double ? static_cast<const double*>(base)[at] : static_cast<const float*>(base)[at];
        im = is_double ? static_cast<const double*>(base)[at + 1] : static_cast<const float*>(base)[at + 1];
    }

    JACOBI_FUNCTION void store(void* base, long long stride, long long at, double re, double im) const {
        store(base, 2 * stride, 2 * at, re);
        store(base, 2 * stride, 2 * at + 1, im);
    }

    JACOBI_FUNCTION void store(void* base, long long stride, long long at, double value) const {
        at += matrix * stride;
        if (is_double) {
            static_cast<double*>(base)[at] = value;
        } else {
            static_cast<float*>(base)[at] = float(value);
        }
    }
};

// A block is one warp. At most 35 KB of shared memory, which every GPU has.
struct Launch {
    int team_size = 2, teams, shared_bytes;
    unsigned blocks;

    JACOBI_FUNCTION explicit Launch(const Job& job) {
        while (team_size < job.side()) team_size *= 2;
        teams = kWarp / team_size;
        shared_bytes = teams * job.workspace() * int(sizeof(double));
        const long long wanted = (job.batch + teams - 1) / teams;
        blocks = unsigned(wanted < (1 << 20) ? wanted : 1 << 20);
    }
};

template <class Warp>
JACOBI_FUNCTION void run_thread(const Job& job, const Launch& launch, unsigned block, int lane, double* shared) {
    const int size = launch.team_size, team = lane / size;
    const unsigned members = (0xffffffffu >> (kWarp - size)) << (team * size);
    const long long step = (long long)launch.blocks * launch.teams;
    for (long long matrix = (long long)block * launch.teams + team; matrix < job.batch; matrix += step) {
        const Threads<Warp> threads = {lane % size, size, members, job.is_double, matrix};
        Solver<Threads<Warp>>(job, threads, shared + team * job.workspace()).run();
        threads.sync();  // the next matrix takes the same memory
    }
}

}  // namespace jacobi
