// The memory of the spectral solver, and its access to the job's tensors. All arithmetic is in double precision.
//
// The same source serves the CPU and CUDA. The template parameter `Team` describes the hardware:
//
//   Real                          one double, or a vector that holds the same entry of several matrices
//   rank, size, sync()            the threads that share the work and its memory; each takes every size-th row
//   load(), store()               move the number at the same place in each of the team's matrices
//   any(), sqrt(), log(), pow()   work on the lanes of a Real
//   kDirect                       whether it has eigen() and singular(), which are faster than Jacobi's method
#pragma once

#include "eigen/jacobi_job.h"
#include "simd/number.h"

template <class Real>
JACOBI_FUNCTION Real larger(Real x, Real y) {
    return x > y ? x : y;
}

template <class Real>
JACOBI_FUNCTION Real magnitude(Real x) {
    return larger(x, -x);
}

template <class Real, bool kComplex>
JACOBI_FUNCTION Real largest_part(Number<Real, kComplex> z) {
    if constexpr (kComplex) return larger(magnitude(z.re), magnitude(z.im));
    else return magnitude(z.re);
}

// A Hermitian matrix with its real parts on and above the diagonal, and any imaginary parts below it.
template <class Real, bool kComplex>
struct PackedHermitian {
    using Scalar = Number<Real, kComplex>;
    Real* data;
    int pitch;

    JACOBI_FUNCTION Real& diagonal(int i) const { return data[i * pitch + i]; }

    // These two need i < j. `set_upper` also takes i == j, and then keeps the real part.
    JACOBI_FUNCTION Scalar upper(int i, int j) const {
        if constexpr (kComplex) return {data[i * pitch + j], data[j * pitch + i]};
        else return {data[i * pitch + j]};
    }
    JACOBI_FUNCTION void set_upper(int i, int j, Scalar z) const {
        if constexpr (kComplex) data[j * pitch + i] = z.im;
        data[i * pitch + j] = z.re;
    }

    JACOBI_FUNCTION Scalar entry(int i, int j) const {
        return i < j ? upper(i, j) : i > j ? conjugate(upper(j, i)) : Scalar{diagonal(i)};
    }
};

template <class Team, bool kComplex>
struct Workspace {
    using Real = typename Team::Real;
    using Scalar = Number<Real, kComplex>;

    const jacobi::Job job;
    const Team team;
    const int n, pitch;
    const long long length;  // of the input's longer side
    const PackedHermitian<Real, kComplex> matrix;
    Scalar* const vectors;  // [n, pitch]; eigenvector j is row j
    Scalar* const column;   // n numbers that the threads pass to each other
    Real* const reals;      // n more, which are real
    Real* const scales;     // the factor of each of the n rows when it is read; a job with weights has more memory here

    JACOBI_FUNCTION Workspace(const jacobi::Job& job, const Team& team, Real* memory)
        : job(job),
          team(team),
          n(job.side()),
          pitch(job.pitch()),
          length(job.rows + job.columns - n),
          matrix{memory, pitch},
          vectors(reinterpret_cast<Scalar*>(memory + (job.kind == jacobi::kNuclearNorm ? 0 : n * pitch))),
          column(vectors + n * pitch),
          reals(reinterpret_cast<Real*>(column + n)),
          scales(reals + n) {}

    JACOBI_FUNCTION static Real all(double x) { return Real{} + x; }

    // A tall input is read as its transpose, whose Gram matrix is smaller and has the same spectrum.
    JACOBI_FUNCTION bool is_tall() const { return job.rows > job.columns; }
    JACOBI_FUNCTION long long place(int i, long long k) const {
        return is_tall() ? k * job.columns + i : i * job.columns + k;
    }

    JACOBI_FUNCTION Scalar read(int i, long long k) const {
        if constexpr (kComplex) return team.load_pair(job.input, n * length, place(i, k));
        else return {team.load(job.input, n * length, place(i, k))};
    }

    JACOBI_FUNCTION void write(int i, long long k, Scalar z) const {
        constexpr int parts = kComplex ? 2 : 1;
        team.store(job.matrices, parts * n * length, parts * place(i, k), z.re);
        if constexpr (kComplex) team.store(job.matrices, 2 * n * length, 2 * place(i, k) + 1, z.im);
    }

    // Dividing by the largest entry keeps fourth powers in range. Single-precision input needs no such scaling.
    JACOBI_FUNCTION static Real divisor_for(Real peak) {
        return peak < 0x1p-1022 ? all(0x1p-1022) : peak > 0x1p1022 ? all(0x1p1022) : peak;
    }

    // The largest real or imaginary part in a row, or one for single-precision input.
    JACOBI_FUNCTION Real peak_of_row(int i) const {
        if (!job.input.is_double) return all(1);
        Real peak = all(0);
        for (long long k = 0; k < length; ++k) peak = larger(peak, largest_part(read(i, k)));
        return peak;
    }

    // Gives all rows the same scale, and returns the largest real or imaginary part in the input.
    JACOBI_FUNCTION Real scale_alike() const {
        for (int i = team.rank; i < n; i += team.size) reals[i] = peak_of_row(i);
        team.sync();
        Real peak = all(0);
        for (int i = 0; i < n; ++i) peak = larger(peak, reals[i]);
        const Real scale = 1.0 / divisor_for(peak);
        for (int i = team.rank; i < n; i += team.size) scales[i] = scale;
        team.sync();
        return peak;
    }

    // Copies the scaled input's columns from `first` on to `block` [n, kColumns]. Those past the end are zero.
    JACOBI_FUNCTION void read_columns(long long first, Scalar* block) const {
        team.sync();
        for (int i = team.rank; i < n; i += team.size)
            for (int k = 0; k < jacobi::kColumns; ++k)
                block[i * jacobi::kColumns + k] = first + k < length ? read(i, first + k) * scales[i] : Scalar{};
        team.sync();
    }

    // sums[k] = the sum over j of coefficient(j) block[j, k], where the rows of the block are `step` apart.
    template <class Coefficient>
    JACOBI_FUNCTION void combine_rows(const Coefficient& coefficient, const Scalar* block,
                                      Scalar (&sums)[jacobi::kColumns], int step = jacobi::kColumns) const {
        JACOBI_UNROLL
        for (int k = 0; k < jacobi::kColumns; ++k) sums[k] = Scalar{};
        for (int j = 0; j < n; ++j) {
            const Scalar factor = coefficient(j);
            JACOBI_UNROLL
            for (int k = 0; k < jacobi::kColumns; ++k) add_product(sums[k], factor, block[j * step + k]);
        }
    }
};
