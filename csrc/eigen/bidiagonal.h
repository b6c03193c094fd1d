// Singular values and left singular vectors by bidiagonalisation and implicit QR steps (Golub and Kahan), with one
// matrix in each lane. A lane that has converged is rotated by exactly the identity.
//
// The wide input becomes lower bidiagonal. The steps work on its transpose, whose right vectors are the wanted ones.
#pragma once

#include "eigen/householder.h"

template <class Team, bool kComplex>
class Bidiagonal : Householder<Team, kComplex> {
    using Base = Householder<Team, kComplex>;
    using Base::all, Base::off_diagonal, Base::diagonal, Base::n, Base::phases, Base::row, Base::taus;
    using Real = typename Team::Real;
    using Scalar = Number<Real, kComplex>;
    static constexpr int kColumns = jacobi::kColumns;

    const Workspace<Team, kComplex>& space;
    Scalar* const block;  // [n, kColumns]

    // Zeroes row k right of the diagonal, and then column k below its subdiagonal.
    void reduce(int k, Real negligible) const {
        const int pitch = space.pitch, width = int(space.length) - k, below = n - k - 1;
        Scalar* const corner = space.vectors + k * pitch + k;
        const auto right = Base::reflection_of(corner, width, negligible);
        diagonal[k] = right.norm;
        if (below == 0) return;
        Base::reflect_lines(corner + pitch, below, pitch, width, 1, corner, right.tau);
        Scalar* const v = row(k) + k + 1;
        for (int i = 0; i < below; ++i) v[i] = corner[(i + 1) * pitch];
        const auto left = Base::reflection_of(v, below, negligible);
        taus[k] = left.tau, off_diagonal[k] = left.norm,
        phases[k + 1] = phases[k] * left.phase * conjugate(right.phase);
        Base::reflect_lines(corner + pitch + 1, width - 1, 1, below, pitch, v, left.tau);
    }

    // A Givens rotation: (f, g) = norm (cosine, sine).
    struct Givens {
        Real cosine, sine, norm;
    };

    template <class Flags>
    static INLINE Givens givens(Real f, Real g, Flags on) {
        const Real norm = Team::sqrt(f * f + g * g), inverse = 1.0 / norm;
        const auto turns = on & (norm > 0.0);
        return {turns ? f * inverse : all(1), turns ? g * inverse : all(0), norm};
    }

    // One step with Wilkinson's shift, over the rows from `start` to l.
    template <class Flags>
    void shifted_step(int l, Real start, Flags active) const {
        Real *const d = diagonal, *const e = off_diagonal;
        const Real above = l > 1 ? e[l - 2] : all(0), coupling = d[l - 1] * e[l - 1];
        const Real last = d[l] * d[l] + e[l - 1] * e[l - 1];
        const Real lean = (d[l - 1] * d[l - 1] + above * above - last) / (2.0 * coupling);
        const Real radius = Team::sqrt(lean * lean + 1.0);
        const Real shift = last - coupling / (lean < 0.0 ? lean - radius : lean + radius);
        Real f = all(0), g = all(0);
        for (int i = 0; i < l; ++i) {
            const auto on = active & (start <= double(i)), first = start == double(i);
            if (!Team::any(on)) continue;
            const Givens right = givens(first ? d[i] * d[i] - shift : f, first ? d[i] * e[i] : g, on);
            if (i > 0) e[i - 1] = on & ~first ? right.norm : e[i - 1];
            const Real upper = right.cosine * e[i] - right.sine * d[i], lower = right.cosine * d[i + 1];
            const Givens left = givens(right.cosine * d[i] + right.sine * e[i], right.sine * d[i + 1], on);
            d[i] = on ? left.norm : d[i];
            f = left.cosine * upper + left.sine * lower, d[i + 1] = left.cosine * lower - left.sine * upper;
            if (i + 1 < l) g = left.sine * e[i + 1], e[i + 1] *= left.cosine;
            this->rotate_basis(i, right.cosine, -right.sine);
        }
        e[l - 1] = active ? f : e[l - 1];
    }

    // A zero on the diagonal would stall a shifted step. This zero-shift step (Demmel and Kahan) moves it to row l and
    // deflates it.
    template <class Flags>
    void unshifted_step(int l, Real start, Flags active, Real tolerance) const {
        Real *const d = diagonal, *const e = off_diagonal;
        const auto flushed = [&](Real x) { return magnitude(x) <= tolerance ? all(0) : x; };
        Givens right = {all(1), all(0), all(0)}, left = right;
        for (int i = 0; i < l; ++i) {
            const auto on = active & (start <= double(i));
            right = givens(flushed(d[i]) * right.cosine, e[i], on);
            if (i > 0) e[i - 1] = active & (start < double(i)) ? left.sine * right.norm : e[i - 1];
            left = givens(left.cosine * right.norm, flushed(d[i + 1]) * right.sine, on);
            d[i] = on ? left.norm : d[i];
            this->rotate_basis(i, right.cosine, -right.sine);
        }
        const Real rest = flushed(d[l]) * right.cosine;
        e[l - 1] = active ? rest * left.sine : e[l - 1], d[l] = active ? rest * left.cosine : d[l];
    }

    // One step toward the singular value at l. Each active lane works on the rows after its last negligible
    // off-diagonal entry.
    template <class Flags>
    void step(int l, Flags active, Real tolerance) const {
        Real start = all(0);
        Flags singular = magnitude(diagonal[0]) <= tolerance;
        for (int i = 1; i <= l; ++i) {
            const auto split = magnitude(off_diagonal[i - 1]) <= tolerance;
            start = split ? all(i) : start, singular = (singular & ~split) | (magnitude(diagonal[i]) <= tolerance);
        }
        if (Team::any(active & singular)) unshifted_step(l, start, active & singular, tolerance);
        if (Team::any(active & ~singular)) shifted_step(l, start, active & ~singular);
    }

  public:
    static int reals(int n) { return Base::reals(n) + n * ((n | 1) + (kComplex ? 2 : 1) * kColumns); }

    Bidiagonal(const Workspace<Team, kComplex>& space, Real* memory)
        : Base(space.n, space.job.matrices.data, memory, memory + Base::reals(space.n), space.n | 1),
          space(space),
          block(reinterpret_cast<Scalar*>(this->basis + n * this->pitch)) {}

    // The results are those of `Jacobi::orthogonalise`.
    void run(Real negligible) const {
        for (int k = 0; k < n; ++k) reduce(k, negligible);
        this->start_basis();
        const Real tolerance = Team::sqrt(negligible);
        for (int l = n - 1; l > 0; --l)
            for (int count = 0; count < Base::kMaxSteps && Team::any(magnitude(off_diagonal[l - 1]) > tolerance);
                 ++count)
                step(l, magnitude(off_diagonal[l - 1]) > tolerance, tolerance);
        for (int i = 0; i < n; ++i) space.reals[i] = magnitude(diagonal[i]);
        if (!this->wants_vectors) return;
        const int pitch = space.pitch, length = int(space.length);
        Scalar* const left = space.vectors + length;
        this->restore(left, pitch);
        for (int i = 0; i < n; ++i)
            for (int j = 0; j < n; ++j) left[i * pitch + j] = conjugate(left[i * pitch + j]);
        for (int first = 0; first < length; first += kColumns) {
            space.read_columns(first, block);
            for (int i = 0; i < n; ++i) {
                Scalar sums[kColumns];
                space.combine_rows([&](int j) { return left[i * pitch + j]; }, block, sums);
                JACOBI_UNROLL
                for (int k = 0; k < kColumns; ++k)
                    if (first + k < length) space.vectors[i * pitch + first + k] = sums[k];
            }
        }
    }
};
