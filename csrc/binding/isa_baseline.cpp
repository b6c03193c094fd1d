// All kernels, compiled for what every CPU of the architecture has: SSE2 on x86-64, NEON on aarch64.
#include "binding/call.h"
#include "eigen/jacobi_job.h"

#define QLAYERS_LEVEL baseline
#include "binding/isa.h"
