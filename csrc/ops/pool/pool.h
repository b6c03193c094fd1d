inline void forward(const Call& call) { Pooling(call, call.size("batch"), nullptr).forward(); }
inline void backward(const Call& call) { Pooling(call, call.size("batch"), nullptr).backward(); }
