// A stand-in for the CUDA driver. It runs the kernel's code on the host, with one real thread for each lane of a warp.
#include <math.h>

#include <barrier>
#include <map>
#include <thread>
#include <vector>

#include "eigen/jacobi_threads.h"

namespace {

enum Status { kSuccess = 0, kInvalidValue = 1, kInvalidContext = 201 };

std::map<unsigned, std::barrier<>> barriers;  // by the mask of their members
thread_local int contexts;                    // that are pushed

struct Warp {
    static void sync(unsigned members) { barriers.at(members).arrive_and_wait(); }
};

}  // namespace

extern "C" {

void* last_stream;
int load_status;

int pushed_contexts() { return contexts; }
int cuInit(unsigned) { return kSuccess; }
int cuDeviceGet(int*, int) { return kSuccess; }
int cuDevicePrimaryCtxRetain(void**, int) { return kSuccess; }
int cuCtxPushCurrent_v2(void*) { return ++contexts, kSuccess; }
int cuCtxPopCurrent_v2(void**) { return --contexts, kSuccess; }
int cuModuleLoadData(void**, const void*) { return contexts ? load_status : kInvalidContext; }
int cuModuleGetFunction(void**, void*, const char*) { return contexts ? kSuccess : kInvalidContext; }
int cuGetErrorString(int, const char** text) { return *text = "the stand-in refuses", kSuccess; }

int cuLaunchKernel(void*, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned shared_bytes, void* stream, void** arguments, void**) {
    const auto job = *static_cast<jacobi::Job*>(arguments[0]);
    const auto launch = *static_cast<jacobi::Launch*>(arguments[1]);
    if (!contexts) return kInvalidContext;
    if (blocks != launch.blocks || threads != jacobi::kWarp || launch.teams * launch.team_size != jacobi::kWarp ||
        shared_bytes != launch.teams * job.workspace() * sizeof(double) || shared_bytes > 48 << 10)
        return kInvalidValue;
    last_stream = stream;
    const auto run = job.is_complex ? jacobi::run_thread<Warp, true> : jacobi::run_thread<Warp, false>;
    for (unsigned block = 0; block < blocks; ++block) {
        barriers.clear();
        for (int first = 0; first < jacobi::kWarp; first += launch.team_size) {
            barriers.try_emplace(unsigned(((1ull << launch.team_size) - 1) << first), launch.team_size);
        }
        std::vector<double> shared(shared_bytes / sizeof(double), NAN);
        std::vector<std::jthread> lanes;
        for (int lane = 0; lane < jacobi::kWarp; ++lane) {
            lanes.emplace_back([&, lane] { run(job, launch, block, lane, shared.data()); });
        }
    }
    return kSuccess;
}

int workspace(jacobi::Job job) { return job.workspace(); }
}
