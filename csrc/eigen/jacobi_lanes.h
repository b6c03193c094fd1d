// The Jacobi solver's team on a CPU: one thread, with one matrix in each lane of a vector.

struct Lanes {
    static constexpr int count = W / 2, rank = 0, size = 1;
    using Real = double __attribute__((vector_size(8 * count)));
    using Flags = std::int64_t __attribute__((vector_size(8 * count)));
    using Floats = float __attribute__((vector_size(4 * count)));
    using Words = std::int32_t __attribute__((vector_size(4 * count)));

    bool is_double;
    Index matrix[count];

    Real* spare;

    void sync() const {}

    bool solve_directly(int n, int pitch, Real* packed, Real* vectors, Real negligible) const {
        if (n > 3) Tridiagonal<Lanes>(n, pitch, packed, vectors, spare).run(negligible);
        return n > 3;
    }

#if QLAYERS_WIDTH == 16
    static INLINE bool any(Flags flags) { return _mm512_test_epi64_mask(__m512i(flags), __m512i(flags)); }
    static INLINE Real sqrt(Real x) { return _mm512_maskz_sqrt_pd(0xff, x); }
#elif QLAYERS_WIDTH == 8
    static INLINE bool any(Flags flags) { return _mm256_movemask_pd(Real(flags)); }
    static INLINE Real sqrt(Real x) { return _mm256_sqrt_pd(x); }
#else
    static INLINE bool any(Flags flags) { return flags[0] | flags[1]; }
    static INLINE Real sqrt(Real x) { return Real{std::sqrt(x[0]), std::sqrt(x[1])}; }
#endif

    static Real log(Real x) {
        for (int lane = 0; lane < count; ++lane) x[lane] = std::log(x[lane]);
        return x;
    }

    static INLINE std::int64_t bits_at(const void* base, Index at) {
        std::int64_t bits;
        std::memcpy(&bits, static_cast<const char*>(base) + 8 * at, 8);
        return bits;
    }

    template <int... Lane>
    INLINE Flags gather(const void* base, Index stride, Index at, std::integer_sequence<int, Lane...>) const {
        return Flags{bits_at(base, matrix[Lane] * stride + at)...};
    }

    INLINE void load(const void* base, Index stride, Index at, Real& re, Real& im) const {
        const auto lanes = std::make_integer_sequence<int, count>{};
        if (is_double) {
            re = Real(gather(base, 2 * stride, 2 * at, lanes)), im = Real(gather(base, 2 * stride, 2 * at + 1, lanes));
            return;
        }
        const Flags pairs = gather(base, stride, at, lanes);  // one load for both halves of a complex64
        constexpr int shift = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 0 : 32;
        re = __builtin_convertvector(Floats(__builtin_convertvector(pairs >> shift, Words)), Real);
        im = __builtin_convertvector(Floats(__builtin_convertvector(pairs >> (32 - shift), Words)), Real);
    }

    INLINE void store(void* base, Index stride, Index at, Real value) const {
        const Floats rounded = __builtin_convertvector(value, Floats);
#pragma GCC unroll 8
        for (int lane = 0; lane < count; ++lane) {
            if (is_double) {
                static_cast<double*>(base)[matrix[lane] * stride + at] = value[lane];
            } else {
                static_cast<float*>(base)[matrix[lane] * stride + at] = rounded[lane];
            }
        }
    }

    INLINE void store(void* base, Index stride, Index at, Real re, Real im) const {
        store(base, 2 * stride, 2 * at, re), store(base, 2 * stride, 2 * at + 1, im);
    }
};

// The arguments are the names of the operation, of its two sizes and of its two buffers.
void solve_in_lanes(const Call& call, const char* operation, const char* rows, const char* columns, const char* values,
                    const char* matrices) {
    const jacobi::Job job = {jacobi::kind_of(operation), call.dtype("matrices") == Dtype::complex128,
                             call.size("batch"),         call.size(rows),
                             call.size(columns),         call.operand<void>("matrices"),
                             call.buffer<void>(values),  call.buffer<void>(matrices)};
    const Index side = job.side(), work = side * side * 16 * (8 * side + job.rows + job.columns);
    parallel_ranges(call.threads, ceil_div(job.batch, Lanes::count), work, [&](Index begin, Index end, int) {
        Scratch<double> memory((job.workspace() + Tridiagonal<Lanes>::reals(int(side))) * Lanes::count);
        auto* const workspace = reinterpret_cast<Lanes::Real*>(static_cast<double*>(memory));
        for (Index group = begin; group < end; ++group) {
            Lanes lanes{job.is_double, {}, workspace + job.workspace()};
            for (int lane = 0; lane < Lanes::count; ++lane) {  // spare lanes repeat the last matrix
                lanes.matrix[lane] = std::min<Index>(group * Lanes::count + lane, job.batch - 1);
            }
            Solver<Lanes>(job, lanes, workspace).run();
        }
    });
}
