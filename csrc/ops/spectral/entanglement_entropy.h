inline void forward(const Call& call) { solve_in_lanes(call, "entanglement_entropy", "rows", "columns", "result", "slopes"); }
