// The body of one SIMD level. The including file names the level and selects its instruction set.
//
// Everything except `kernels` has internal linkage, so the linker cannot give one level's code to another.

namespace qlayers::QLAYERS_LEVEL {
namespace {

// In the order of their dependence.
#include "simd/vec.h"
#include "simd/half_precision.h"
#include "gemm/microkernel.h"
#include "gemm/blocked.h"
#include "kets/kets.h"
#include "kets/mixture.h"
#include "measure/common.h"
#include "gemm/dispatch.h"
#include "tensor/loop_nest.h"
#include "pool/pool.h"
#include "kets/polar_rows.h"
#include "kets/superpose.h"
#include "kets/embedding_bwd.h"
#include "gemm/skinny.h"
#include "kets/mixture_matrix.h"
#include "gemm/unpacked_panels.h"
#include "simd/batch_lanes.h"
#include "gemm/unpacked_rows.h"
#include "overlap/inner_products.h"
#include "overlap/inner_products_batched.h"
#include "measure/kets.h"
#include "measure/kets_few_vectors.h"
#include "measure/matrices.h"
#include "sequence/scan.h"
#include "eigen/jacobi_lanes.h"

// Every operation defines `forward`. One that defines no `backward` of its own finds this one.
constexpr std::nullptr_t backward = nullptr;

#include "index.h"  // written by qlayers/backends/sources.py

}  // namespace

const Kernel* const kernels = table;

}  // namespace qlayers::QLAYERS_LEVEL
