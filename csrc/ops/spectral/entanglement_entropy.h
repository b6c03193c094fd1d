#pragma once

inline void forward(const Call& call) { solve_in_lanes(call, jacobi::kEntanglement); }
