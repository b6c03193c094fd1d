// All kernels, compiled for AVX2 with FMA.
#include "binding/call.h"
#include "eigen/jacobi_job.h"

#if defined(__x86_64__)
#define QLAYERS_LEVEL avx2
#define QLAYERS_WIDTH 8
#define QLAYERS_REGISTERS 16
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#include "binding/isa.h"
#pragma clang attribute pop
#else
#pragma GCC target("avx2,fma")
#include "binding/isa.h"
#endif
#endif
