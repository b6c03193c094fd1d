inline void forward(const Call& call) {
    const float* const traces = call.operand("traces");
    const auto trace = [&](Index row) { return traces[row]; };
    confine(Pass(call), call.operand("values"), call.size("operators"), call.buffer("result"), !traces, trace);
}
