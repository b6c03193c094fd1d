// The eigenvalues and eigenvectors of Hermitian matrices.
#pragma once

#include "eigen/jacobi_lanes.h"

inline void forward(const Call& call) { solve_in_lanes(call, jacobi::kEigen); }
