// All kernels, compiled for what every CPU of the architecture has: SSE2 on x86-64, NEON on aarch64.
#include "binding/call.h"
#include "eigen/jacobi_job.h"

#define QLAYERS_LEVEL baseline
#define QLAYERS_WIDTH 4
#if defined(__aarch64__)
#define QLAYERS_REGISTERS 32
#else
#define QLAYERS_REGISTERS 16
#endif
#include "binding/isa.h"
