inline void forward(const Call& call) { solve_in_lanes(call, "entanglement", "rows", "columns", "result", "slopes"); }
