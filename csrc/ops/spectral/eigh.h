inline void forward(const Call& call) { solve_in_lanes(call, "eigh", "dim", "dim", "values", "vectors"); }
