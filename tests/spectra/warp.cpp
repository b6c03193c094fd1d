// Runs the CUDA kernel's code on the host, with one real thread for each lane of a warp.
#include <math.h>

#include <barrier>
#include <map>
#include <thread>
#include <vector>

#include "eigen/jacobi_threads.h"

namespace {

std::map<unsigned, std::barrier<>> barriers;  // by the mask of their members

struct Warp {
    static void sync(unsigned members) { barriers.at(members).arrive_and_wait(); }
};

}  // namespace

extern "C" void solve(jacobi::Job job) {
    jacobi::Launch launch(job);
    launch.blocks = 1;  // so that a team takes several matrices in turn, as it does in a very large batch
    barriers.clear();
    for (int first = 0; first < jacobi::kWarp; first += launch.team_size) {
        barriers.try_emplace(unsigned(((1ull << launch.team_size) - 1) << first), launch.team_size);
    }
    std::vector<double> shared(launch.shared_bytes / sizeof(double), NAN);
    const auto run = job.is_complex ? jacobi::run_thread<Warp, true> : jacobi::run_thread<Warp, false>;
    std::vector<std::jthread> lanes;
    for (int lane = 0; lane < jacobi::kWarp; ++lane) {
        lanes.emplace_back([&, lane] { run(job, launch, 0, lane, shared.data()); });
    }
}
