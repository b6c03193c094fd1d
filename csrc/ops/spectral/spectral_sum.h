// The sum of a function over the eigenvalues of each matrix's Hermitian part, such as −tr A ln A.
#pragma once

#include "eigen/jacobi_lanes.h"

inline void forward(const Call& call) { solve_in_lanes(call, jacobi::kSpectralSum); }
