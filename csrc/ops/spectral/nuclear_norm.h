// The sum of each matrix's singular values.
#pragma once

inline void forward(const Call& call) { solve_in_lanes(call, jacobi::kNuclearNorm); }
