// An entropy, or another spectral sum, of the state X X† / |X|².
#pragma once

#include "eigen/jacobi_lanes.h"

inline void forward(const Call& call) { solve_in_lanes(call, jacobi::kEntanglement); }
