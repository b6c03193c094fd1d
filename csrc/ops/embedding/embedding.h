inline void forward(const Call& call) { store_kets(TableRows(call, 1), call.buffer("result")); }

inline void backward(const Call& call) {
    const TableRows all(call, 1);
    sum_into_tables(all, segments_of(all, nullptr), call.upstream("result"), nullptr, nullptr, nullptr);
}
