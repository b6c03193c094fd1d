inline void forward(const Call& call) { solve_in_lanes(call, "entropy", "dim", "dim", "result", "slopes"); }
