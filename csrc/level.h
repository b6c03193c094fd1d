// The body of one SIMD level. The including file names the level and its instruction set. Everything but `run` and
// `solve` has internal linkage, so the linker can never hand one level's code to another.

namespace qlayers::QLAYERS_LEVEL {
namespace {

// In the order of their dependence.
#include "simd.h"
#include "halves.h"
#include "microkernel.h"
#include "matmul.h"
#include "kets.h"
#include "superpose.h"
#include "segment_sum.h"
#include "thin.h"
#include "gram.h"
#include "born.h"
#include "few_vectors.h"
#include "projectors.h"
#include "jacobi.h"
#include "jacobi_lanes.h"

}  // namespace

void run(const Call& call) {
    const bool forward = !call.upstream, tables = call.in.ids;
    switch (call.operation) {
        case Operation::polar: return (forward ? polar_forward : tables ? embedding_backward : polar_backward)(call);
        case Operation::superpose:
            return (forward ? superpose_forward : tables ? bag_backward : superpose_backward)(call);
        case Operation::density: return (forward ? density_forward : density_backward)(call);
        case Operation::factored:
            if (has_few_vectors(call)) return (forward ? few_vectors_forward : few_vectors_backward)(call);
            return (forward ? factored_forward : factored_backward)(call);
        case Operation::packed: return (forward ? packed_forward : packed_backward)(call);
        case Operation::pair: return (forward ? pair_forward : pair_backward)(call);
        case Operation::dense: return (forward ? dense_forward : dense_backward)(call);
        case Operation::applied: return (forward ? applied_forward : applied_backward)(call);
    }
}

void solve(const jacobi::Job& job, int threads) { solve_in_lanes(job, threads); }

}  // namespace qlayers::QLAYERS_LEVEL
