// The Jacobi solver as a C library for CUDA, which qlayers/backends/jacobi.py loads with ctypes.
//
// The functions that can fail return null, or the text of CUDA's error.

#include <cuda_runtime.h>

#define JACOBI_FUNCTION __host__ __device__ __forceinline__
#include "index.h"
#include "eigen/jacobi_threads.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

struct Warp {
    JACOBI_FUNCTION static void sync(unsigned members) {
#ifdef __CUDA_ARCH__
        __syncwarp(members);
#endif
    }
};

template <bool kComplex>
__global__ void __launch_bounds__(jacobi::kWarp) solve(jacobi::Job job, jacobi::Launch launch) {
    extern __shared__ double shared[];
    jacobi::run_thread<Warp, kComplex>(job, launch, blockIdx.x, threadIdx.x, shared);
}

const char* describe(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

}  // namespace

EXPORTED const char* qlayers_source() { return QLAYERS_SOURCE; }

// Whether the driver can run this build on the device.
EXPORTED const char* qlayers_jacobi_probe(int device) {
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaSetDevice(device);
    return describe(status == cudaSuccess ? cudaFuncGetAttributes(&attributes, solve<true>) : status);
}

// Queue a job on a stream, without waiting for it.
EXPORTED const char* qlayers_jacobi(jacobi::Job job, int device, void* stream) {
    if (job.batch < 1 || job.side() < 1 || job.side() > jacobi::kMaxSide) return describe(cudaErrorInvalidValue);
    if (const cudaError_t status = cudaSetDevice(device)) return describe(status);
    jacobi::Launch launch(job);
    void* arguments[] = {&job, &launch};
    return describe(cudaLaunchKernel(job.is_complex ? solve<true> : solve<false>, dim3(launch.blocks),
                                     dim3(jacobi::kWarp), arguments, launch.shared_bytes,
                                     static_cast<cudaStream_t>(stream)));
}
