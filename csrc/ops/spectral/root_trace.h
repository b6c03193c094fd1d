inline void forward(const Call& call) { solve_in_lanes(call, "root_trace", "dim", "dim", "result", "slopes"); }
