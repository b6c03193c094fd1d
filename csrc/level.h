// The body of one SIMD level. The including file names the level and its instruction set. Everything but `kernels` has
// internal linkage, so the linker can never hand one level's code to another.

namespace qlayers::QLAYERS_LEVEL {
namespace {

// In the order of their dependence.
#include "simd.h"
#include "halves.h"
#include "microkernel.h"
#include "matmul.h"
#include "kets.h"
#include "mixture.h"
#include "measurement.h"
#include "strided.h"
#include "pooling.h"
#include "tokens.h"
#include "superpose.h"
#include "segment_sum.h"
#include "thin.h"
#include "gram.h"
#include "panels.h"
#include "lanes.h"
#include "aligned_rows.h"
#include "meeting.h"
#include "meeting_lanes.h"
#include "born.h"
#include "few_vectors.h"
#include "projectors.h"
#include "jacobi.h"
#include "tridiagonal.h"
#include "jacobi_lanes.h"

// Each file of ops/ defines `forward`, and hides this unless its record has a backward pass in torch.
constexpr std::nullptr_t backward = nullptr;

#include "index.h"  // written by qlayers/backends/sources.py

}  // namespace

const Kernel* const kernels = table;

}  // namespace qlayers::QLAYERS_LEVEL
