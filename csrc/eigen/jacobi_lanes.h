// The spectral solver on a CPU. Its team (see workspace.h) is one thread, with one matrix in each SIMD lane.
#pragma once

#include "eigen/bidiagonal.h"
#include "eigen/solver.h"
#include "eigen/tridiagonal.h"
#include "simd/vec.h"

struct LaneTeam {
    static constexpr int count = WD, rank = 0, size = 1;
    using Real = Doubles;
    using Flags = std::int64_t __attribute__((vector_size(8 * count)));
    using Floats = float __attribute__((vector_size(4 * count)));
    using Words = std::int32_t __attribute__((vector_size(4 * count)));

    static constexpr bool kDirect = true;

    Index matrix[count];
    Real* scratch;  // extra memory for the Householder solvers

    void sync() const {}

    template <bool kComplex>
    void eigen(const Workspace<LaneTeam, kComplex>& space, Real negligible) const {
        Tridiagonal<LaneTeam, kComplex>(space, scratch).run(negligible);
    }

    template <bool kComplex>
    void singular(const Workspace<LaneTeam, kComplex>& space, Real negligible) const {
        Bidiagonal<LaneTeam, kComplex>(space, scratch).run(negligible);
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

    static Real pow(Real x, double power) {
        if (power == 0.5 || power == 2) return power == 2 ? x * x : sqrt(x);
        for (int lane = 0; lane < count; ++lane) x[lane] = std::pow(x[lane], power);
        return x;
    }

    template <class Entry>
    static INLINE Entry entry_at(const void* base, Index at) {
        Entry entry;
        std::memcpy(&entry, static_cast<const char*>(base) + sizeof(Entry) * at, sizeof(Entry));
        return entry;
    }

    template <class Vector, class Entry, int... Lane>
    INLINE Vector gather(const void* base, Index stride, Index at, std::integer_sequence<int, Lane...>) const {
        return Vector{entry_at<Entry>(base, matrix[Lane] * stride + at)...};
    }

    INLINE Real load(jacobi::Array array, Index stride, Index at) const {
        const auto lanes = std::make_integer_sequence<int, count>{};
        if (array.is_double) return gather<Real, double>(array.data, stride, at, lanes);
        return __builtin_convertvector(gather<Floats, float>(array.data, stride, at, lanes), Real);
    }

    INLINE Number<Real, true> load_pair(jacobi::Array array, Index stride, Index at) const {
        if (array.is_double) return {load(array, 2 * stride, 2 * at), load(array, 2 * stride, 2 * at + 1)};
        // One load takes both halves of a complex64.
        const Flags pairs =
            gather<Flags, std::int64_t>(array.data, stride, at, std::make_integer_sequence<int, count>{});
        constexpr int shift = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 0 : 32;
        return {__builtin_convertvector(Floats(__builtin_convertvector(pairs >> shift, Words)), Real),
                __builtin_convertvector(Floats(__builtin_convertvector(pairs >> (32 - shift), Words)), Real)};
    }

    INLINE void store(jacobi::Array array, Index stride, Index at, Real value) const {
        const Floats rounded = __builtin_convertvector(value, Floats);
#pragma GCC unroll 8
        for (int lane = 0; lane < count; ++lane) {
            if (array.is_double) {
                static_cast<double*>(array.data)[matrix[lane] * stride + at] = value[lane];
            } else {
                static_cast<float*>(array.data)[matrix[lane] * stride + at] = rounded[lane];
            }
        }
    }
};

inline jacobi::Array array_of(const Call& call, const char* name, const void* address) {
    return {const_cast<void*>(address), call.dtype(name) == Dtype::float64 || call.dtype(name) == Dtype::complex128};
}

void solve_in_lanes(const Call& call, jacobi::Kind kind) {
    const auto operand = [&](const char* name) { return array_of(call, name, call.operand<void>(name)); };
    const auto buffer = [&](const char* name) { return array_of(call, name, call.buffer<void>(name)); };
    const bool eigen = kind == jacobi::kEigen, square = eigen || kind == jacobi::kSpectralSum;
    jacobi::Job job = {};
    job.kind = kind, job.is_complex = call.is_complex("matrices"), job.batch = call.size("batch");
    job.rows = call.size(square ? "dim" : "rows"), job.columns = call.size(square ? "dim" : "columns");
    job.input = operand("matrices");
    job.values = buffer(eigen ? "values" : "result"), job.matrices = buffer(eigen ? "vectors" : "slopes");
    if (kind == jacobi::kSpectralSum || kind == jacobi::kEntanglement) {
        const char* const rules[] = {"entropy", "absolute", "power", "renyi"};
        for (int rule = 0; rule < 4; ++rule)
            if (call.is("rule", rules[rule])) job.rule = jacobi::Rule(rule);
        job.alpha = call.number("alpha");
    }
    if (kind == jacobi::kEntanglement) job.weights = operand("weights"), job.weight_slopes = buffer("weight_slopes");
    const Index side = job.side(), work = side * side * (job.is_complex ? 16 : 8) * (8 * side + job.rows + job.columns);
    parallel_ranges(call.threads, ceil_div(job.batch, LaneTeam::count), work, [&](Index begin, Index end, int) {
        Scratch<double> memory((job.workspace() + Bidiagonal<LaneTeam, true>::reals(int(side))) * LaneTeam::count);
        auto* const workspace = reinterpret_cast<LaneTeam::Real*>(static_cast<double*>(memory));
        for (Index group = begin; group < end; ++group) {
            LaneTeam lanes{{}, workspace + job.workspace()};
            for (int lane = 0; lane < LaneTeam::count; ++lane) {  // unused lanes repeat the last matrix
                lanes.matrix[lane] = std::min<Index>(group * LaneTeam::count + lane, job.batch - 1);
            }
            if (job.is_complex) Solver<LaneTeam, true>(job, lanes, workspace).run();
            else Solver<LaneTeam, false>(job, lanes, workspace).run();
        }
    });
}
