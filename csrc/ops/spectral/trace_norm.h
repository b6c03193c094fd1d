inline void forward(const Call& call) { solve_in_lanes(call, "trace_norm", "dim", "dim", "result", "slopes"); }
