// All kernels, compiled for AVX-512.
#include "binding/call.h"
#include "eigen/jacobi_job.h"

#if defined(__x86_64__)
#define QLAYERS_LEVEL avx512
#define QLAYERS_WIDTH 16
#define QLAYERS_REGISTERS 32
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,avx512f,avx512dq,avx512bw,avx512vl"))), \
                             apply_to = function)
#include "binding/isa.h"
#pragma clang attribute pop
#else
#pragma GCC target("avx2,fma,avx512f,avx512dq,avx512bw,avx512vl")
#include "binding/isa.h"
#endif
#endif
