// The sum of each matrix's singular values.
#pragma once

#include "eigen/jacobi_lanes.h"

inline void forward(const Call& call) { solve_in_lanes(call, jacobi::kNuclearNorm); }
