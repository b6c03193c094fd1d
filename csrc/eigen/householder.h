// What tridiagonal.h and bidiagonal.h share, with one matrix in each lane.
//
// Each reduces its matrix to a real one with two diagonals by Householder reflections, diagonalises that by Givens
// rotations, and transforms the vectors back. Beyond a few rows, this is a tenth of the work of Jacobi's method.
#pragma once

#include "eigen/workspace.h"
#include "simd/vec.h"

template <class Team, bool kComplex>
struct Householder {
    using Real = typename Team::Real;
    using Scalar = Number<Real, kComplex>;
    static constexpr int kMaxSteps = 60;  // for one eigenvalue or singular value; it takes about two

    const int n;
    const bool wants_vectors;
    Scalar *const triangle, *const work, *const phases;
    Real *const diagonal, *const off_diagonal, *const taus;
    Real* const basis;  // [n, pitch]: the vectors of the real matrix, as rows
    const int pitch;

    static int reals(int n) { return (kComplex ? 2 : 1) * (n * (n + 1) / 2 + 2 * n) + 3 * n; }

    Householder(int n, bool wants_vectors, Real* memory, Real* basis, int pitch)
        : n(n),
          wants_vectors(wants_vectors),
          triangle(reinterpret_cast<Scalar*>(memory)),
          work(triangle + n * (n + 1) / 2),
          phases(work + n),
          diagonal(reinterpret_cast<Real*>(phases + n)),
          off_diagonal(diagonal + n),
          taus(off_diagonal + n),
          basis(basis),
          pitch(pitch) {
        phases[0] = Scalar{all(1)}, off_diagonal[n - 1] = all(0);
    }

    static INLINE Real all(double x) { return Real{} + x; }

    // Row i of the upper triangle, indexed by column. Its part right of the diagonal ends up holding Householder vector
    // i.
    Scalar* row(int i) const { return triangle + i * n - i * (i + 1) / 2; }

    // I - tau v v^H takes x to (norm phase, 0, ..., 0).
    struct Reflection {
        Real tau, norm;
        Scalar phase;
    };

    // Replaces x by v. A negligible x counts as zero, and its reflection is exactly the identity.
    static INLINE Reflection reflection_of(Scalar* x, int count, Real negligible) {
        Real squares = all(0);
        for (int j = 0; j < count; ++j) squares += squared_modulus(x[j]);
        const auto active = squares > negligible;
        const Real norm = active ? Team::sqrt(squares) : all(0), head_square = squared_modulus(x[0]);
        const Real head = kComplex ? Team::sqrt(head_square) : magnitude(x[0].re);
        Scalar phase = {x[0].re < 0.0 ? all(-1) : all(1)};
        if constexpr (kComplex) phase = where(active & (head_square > 0x1p-900), x[0] * (1.0 / head), Scalar{all(1)});
        x[0] = x[0] + phase * norm;
        return {active ? 1.0 / (norm * (norm + head)) : all(0), norm, -phase};
    }

    // Replaces each of `count` lines of `size` entries by line - tau (line . conj(v)) v.
    static INLINE void reflect_lines(Scalar* lines, int count, int line_step, int size, int step, const Scalar* v,
                                     Real tau) {
        constexpr int kGroup = kComplex ? 2 : 4;
        for (int first = 0; first < count; first += kGroup) {
            Scalar *group[kGroup], along[kGroup] = {};  // past the end, the last line is repeated
            JACOBI_UNROLL
            for (int g = 0; g < kGroup; ++g) group[g] = lines + std::min(first + g, count - 1) * line_step;
            for (int j = 0; j < size; ++j) {
                JACOBI_UNROLL
                for (int g = 0; g < kGroup; ++g) add_conjugate_product(along[g], group[g][j * step], v[j]);
            }
            JACOBI_UNROLL
            for (int g = 0; g < kGroup; ++g) along[g] = along[g] * -tau;
            for (int j = 0; j < size; ++j) {
                Scalar entries[kGroup];
                JACOBI_UNROLL
                for (int g = 0; g < kGroup; ++g)
                    entries[g] = group[g][j * step], add_product(entries[g], along[g], v[j]);
                JACOBI_UNROLL
                for (int g = 0; g < kGroup; ++g) group[g][j * step] = entries[g];
            }
        }
    }

    void start_basis() const {
        for (int i = 0; wants_vectors && i < n; ++i)
            for (int j = 0; j < n; ++j) basis[i * pitch + j] = all(i == j);
    }

    // Rows i and i + 1 of the basis become (cosine x - sine y, sine x + cosine y).
    INLINE void rotate_basis(int i, Real cosine, Real sine) const {
        Real *const upper = basis + i * pitch, *const under = upper + pitch;
        for (int k = 0; wants_vectors && k < n; ++k) {
            const Real x = upper[k], y = under[k];
            upper[k] = cosine * x - sine * y, under[k] = sine * x + cosine * y;
        }
    }

    // Transforms the basis back into the vectors of the original matrix, as rows that are `step` apart.
    void restore(Scalar* vectors, int step) const {
        for (int i = 0; i < n; ++i)
            for (int j = 0; j < n; ++j) vectors[i * step + j] = phases[j] * basis[i * pitch + j];
        for (int first = 0; first < n; first += 4)  // a few rows stay in the cache through all the reflections
            for (int k = n - 2; k >= 0; --k)
                reflect_lines(vectors + first * step + k + 1, std::min(4, n - first), step, n - k - 1, 1,
                              row(k) + k + 1, taus[k]);
    }
};
