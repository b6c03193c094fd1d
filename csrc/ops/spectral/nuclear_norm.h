inline void forward(const Call& call) { solve_in_lanes(call, "nuclear_norm", "rows", "columns", "result", "slopes"); }
