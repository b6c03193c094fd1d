// Eigenvalues and eigenvectors by tridiagonalisation and implicit QL steps, with one matrix in each lane. A lane that
// has converged is rotated by exactly the identity.
#pragma once

#include "eigen/householder.h"

template <class Team, bool kComplex>
class Tridiagonal : Householder<Team, kComplex> {
    using Base = Householder<Team, kComplex>;
    using Base::all, Base::off_diagonal, Base::diagonal, Base::n, Base::phases, Base::row, Base::taus, Base::work;
    using Real = typename Team::Real;
    using Scalar = Number<Real, kComplex>;

    const Workspace<Team, kComplex>& space;

    // Zeroes column k below its subdiagonal, and row k likewise.
    void reflect(int k, Real negligible) const {
        Scalar* const v = row(k);
        for (int j = k + 1; j < n; ++j) v[j] = conjugate(v[j]), work[j] = Scalar{};
        const auto [tau, norm, phase] = Base::reflection_of(v + k + 1, n - k - 1, negligible);
        taus[k] = tau, off_diagonal[k] = norm, phases[k + 1] = phases[k] * phase;
        Real along = all(0);
        for (int i = k + 1; i < n; ++i) {
            const Scalar *const a = row(i), own = v[i];
            // The real and imaginary parts of the row have separate sums, which halves the chain of dependent
            // additions.
            Scalar total = work[i] + own * a[i].re;
            [[maybe_unused]] Scalar other = {};
            for (int j = i + 1; j < n; ++j) {
                total = total + v[j] * a[j].re;
                if constexpr (kComplex) other = other + v[j] * a[j].im;
                add_conjugate_product(work[j], own, a[j]);
            }
            if constexpr (kComplex) total = total + Scalar{-other.im, other.re};
            work[i] = total * tau;
            along += real_dot(own, work[i]);
        }
        along *= tau * 0.5;
        for (int i = k + 1; i < n; ++i) work[i] = v[i] * along - work[i];
        for (int i = k + 1; i < n; ++i) {
            Scalar *const a = row(i), own = v[i], image = work[i];
            for (int j = i; j < n; ++j) {
                Scalar entry = a[j];
                add_conjugate_product(entry, own, work[j]), add_conjugate_product(entry, image, v[j]);
                a[j] = entry;
            }
        }
    }

    // One step toward the eigenvalue at l. Each active lane works on the rows up to its first negligible off-diagonal
    // entry.
    template <class Flags>
    void step(int l, Flags active, Real tolerance) const {
        Real *const d = diagonal, *const e = off_diagonal, end = all(n - 1);
        for (int i = n - 2; i > l; --i) end = magnitude(e[i]) <= tolerance ? all(i) : end;
        const Real lean = (d[l + 1] - d[l]) / (2.0 * e[l]), radius = Team::sqrt(lean * lean + 1.0);
        const Real shift = d[l] - e[l] / (lean < 0.0 ? lean - radius : lean + radius);
        Real s = all(1), c = all(1), p = all(0), g = all(0);
        for (int i = n - 2; i >= l; --i) {
            const auto on = active & (end > double(i)), first = end == double(i + 1);
            if (!Team::any(on)) continue;
            g = first ? d[i + 1] - shift : g;
            const Real f = s * e[i], b = c * e[i], r = Team::sqrt(f * f + g * g), inverse = 1.0 / r;
            const auto turns = on & (r > 0.0);
            const Real sine = turns ? f * inverse : all(0), cosine = turns ? g * inverse : all(1);
            const Real lower = d[i + 1] - p, moved = (d[i] - lower) * sine + 2.0 * cosine * b;
            e[i + 1] = on ? (first ? all(0) : r) : e[i + 1];
            p = on ? sine * moved : p;
            d[i + 1] = on ? lower + p : d[i + 1];
            g = cosine * moved - b, s = on ? sine : s, c = on ? cosine : c;
            this->rotate_basis(i, cosine, sine);
        }
        d[l] -= p, e[l] = active ? g : e[l];
    }

  public:
    // Once the matrix has been copied, its memory is reused for the basis.
    Tridiagonal(const Workspace<Team, kComplex>& space, Real* memory)
        : Base(space.n, space.job.matrices.data, memory, space.matrix.data, space.pitch), space(space) {}

    // The results are those of `Jacobi::diagonalise`.
    void run(Real negligible) const {
        for (int i = 0; i < n; ++i) {
            row(i)[i] = Scalar{space.matrix.diagonal(i)};
            for (int j = i + 1; j < n; ++j) row(i)[j] = space.matrix.upper(i, j);
        }
        for (int k = 0; k + 1 < n; ++k) reflect(k, negligible);
        for (int i = 0; i < n; ++i) diagonal[i] = row(i)[i].re;
        this->start_basis();
        const Real tolerance = Team::sqrt(negligible);
        for (int l = 0; l + 1 < n; ++l)
            for (int count = 0; count < Base::kMaxSteps && Team::any(magnitude(off_diagonal[l]) > tolerance); ++count)
                step(l, magnitude(off_diagonal[l]) > tolerance, tolerance);
        if (this->wants_vectors) this->restore(space.vectors, space.pitch);
        for (int i = 0; i < n; ++i) space.matrix.diagonal(i) = diagonal[i];
    }
};
