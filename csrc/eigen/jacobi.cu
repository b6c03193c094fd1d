// The spectral solver's CUDA kernel. qlayers/backends/jacobi.py compiles it with NVRTC at first use, with
// JACOBI_COMPLEX set to true or false, and launches it. NVRTC has no standard library, so nothing here may include one.

#define JACOBI_FUNCTION __device__ __forceinline__
#include "eigen/jacobi_threads.h"

struct Warp {
    JACOBI_FUNCTION static void sync(unsigned members) { __syncwarp(members); }
};

extern "C" __global__ void __launch_bounds__(jacobi::kWarp) jacobi_kernel(jacobi::Job job, jacobi::Launch launch) {
    extern __shared__ double shared[];
    jacobi::run_thread<Warp, JACOBI_COMPLEX>(job, launch, blockIdx.x, threadIdx.x, shared);
}
