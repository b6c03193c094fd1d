inline void forward(const Call& call) { pack_mixtures(Mixture(call), call.buffer("result")); }
inline void backward(const Call& call) { pull_back_packed(Mixture(call), call.upstream("result")); }
