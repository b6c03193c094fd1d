// Cyclic Jacobi rotations: two-sided ones for eigenvectors, and one-sided ones for singular vectors.
#pragma once

#include "eigen/workspace.h"

template <class Team, bool kComplex>
class Jacobi : public Workspace<Team, kComplex> {
  protected:
    using Base = Workspace<Team, kComplex>;
    using Base::all, Base::column, Base::job, Base::length, Base::matrix, Base::n, Base::pitch, Base::reals, Base::team,
        Base::vectors;

  private:
    using Real = typename Team::Real;
    using Scalar = Number<Real, kComplex>;
    static constexpr int kMaxSweeps = 60;  // convergence is quadratic and takes about ten

    struct Rotation {
        Real c;
        Scalar s;
        Real shift;  // moves from the first diagonal entry to the second
    };

    // Multiplies the row (first, second) by the unitary [[c, s], [-conj(s), c]].
    JACOBI_FUNCTION static void rotate_entries(Scalar& first, Scalar& second, Real c, Scalar s) {
        const Scalar x = first, y = second;
        Scalar new_x = x * c, new_y = y * c;
        add_conjugate_product(new_x, y, -s), add_product(new_y, x, s);
        first = new_x, second = new_y;
    }

    // The rotation that diagonalises the Hermitian [[first, a], [conj(a), second]]. An inactive lane gets exactly the
    // identity, so a matrix's result does not depend on the matrices in the other lanes.
    template <class Flags>
    JACOBI_FUNCTION static Rotation rotation_for(Real first, Real second, Scalar a, Flags active) {
        const Real square = squared_modulus(a), half_gap = (second - first) * 0.5;
        const Real radius = Team::sqrt(half_gap * half_gap + square), reach = magnitude(half_gap) + radius;
        const Real inverse = 1.0 / Team::sqrt(2.0 * radius * reach), lean = half_gap < 0.0 ? -inverse : inverse;
        return {active ? reach * inverse : all(1), where(active, a * lean, Scalar{}),
                active ? 2.0 * radius * inverse * lean * square : all(0)};
    }

    // The pairs with p + q = round (mod n) share no index, so they can be rotated in parallel.
    template <class Body>
    JACOBI_FUNCTION void for_each_pair(int round, const Body& body) const {
        const int low = (round + 1) / 2, pairs = low + (n - 1 - round) / 2;
        for (int pair = team.rank; pair < pairs; pair += team.size) {
            const int p = pair < low ? pair : pair - low + round + 1;
            body(p, pair < low ? round - p : round + n - p);
        }
        team.sync();
    }

    // Finds the rotation that zeroes the entry (p, q) for p < q, applies it to that 2 x 2 block, and stores its c and s
    // at index p.
    JACOBI_FUNCTION void find_rotation(int p, int q, Real negligible) const {
        const Scalar a = matrix.upper(p, q);
        const auto active = squared_modulus(a) > negligible;
        const Rotation rotation = rotation_for(matrix.diagonal(p), matrix.diagonal(q), a, active);
        matrix.diagonal(p) -= rotation.shift, matrix.diagonal(q) += rotation.shift;
        matrix.set_upper(p, q, where(active, Scalar{}, a));
        reals[p] = rotation.c, column[p] = rotation.s;
    }

    // Rotates the entries (k, p) and (k, q). Those below the diagonal are stored as their conjugates above it.
    template <bool kBelowP, bool kBelowQ>
    JACOBI_FUNCTION void rotate_row(int k, int p, int q, Real c, Scalar s) const {
        Scalar x = kBelowP ? conjugate(matrix.upper(p, k)) : matrix.upper(k, p);
        Scalar y = kBelowQ ? conjugate(matrix.upper(q, k)) : matrix.upper(k, q);
        rotate_entries(x, y, c, s);
        kBelowP ? matrix.set_upper(p, k, conjugate(x)) : matrix.set_upper(k, p, x);
        kBelowQ ? matrix.set_upper(q, k, conjugate(y)) : matrix.set_upper(k, q, y);
    }

    // Applies the stored rotation to the rest of the matrix and to the eigenvectors. Returns whether it changed
    // anything.
    JACOBI_FUNCTION bool rotate(int p, int q) const {
        const Real c = reals[p];
        const Scalar s = column[p];
        if (!Team::any(largest_part(s) > 0.0)) return false;
        for (int k = team.rank; k < p; k += team.size) rotate_row<false, false>(k, p, q, c, s);
        for (int k = p + 1 + team.rank; k < q; k += team.size) rotate_row<true, false>(k, p, q, c, s);
        for (int k = q + 1 + team.rank; k < n; k += team.size) rotate_row<true, true>(k, p, q, c, s);
        if (job.matrices.data) {
            for (int k = team.rank; k < n; k += team.size)
                rotate_entries(vectors[p * pitch + k], vectors[q * pitch + k], c, s);
        }
        team.sync();
        return true;
    }

    JACOBI_FUNCTION bool run_round(int round, Real negligible) const {
        for_each_pair(round, [&](int p, int q) { find_rotation(p, q, negligible); });
        const int low = (round + 1) / 2;
        bool moved = false;
        for (int p = 0; p < low; ++p) moved |= rotate(p, round - p);
        for (int p = round + 1; 2 * p < round + n; ++p) moved |= rotate(p, round + n - p);
        team.sync();
        return moved;
    }

    // Sets column[p] to a nonzero value if it rotates the rows.
    JACOBI_FUNCTION void orthogonalise_pair(int p, int q, Real negligible) const {
        Real first = all(0), second = all(0);
        Scalar a = {};
        for (int k = 0; k < length; ++k) {
            const Scalar x = vectors[p * pitch + k], y = vectors[q * pitch + k];
            first += squared_modulus(x), second += squared_modulus(y), a = a + y * conjugate(x);
        }
        const Real limit = first * second * (4 * length * jacobi::kEpsilon * jacobi::kEpsilon);
        const auto active = (squared_modulus(a) > limit) & (first > negligible) & (second > negligible);
        if (!Team::any(active)) return;
        const Rotation rotation = rotation_for(first, second, a, active);
        const int width = job.matrices.data ? length + n : length;
        for (int k = 0; k < width; ++k)
            rotate_entries(vectors[p * pitch + k], vectors[q * pitch + k], rotation.c, rotation.s);
        column[p].re = all(1);
    }

    // Writes the identity into `vectors`, from this column on.
    JACOBI_FUNCTION void start_from_identity(long long first) const {
        for (int i = team.rank; i < n; i += team.size) {
            for (int j = 0; j < n; ++j) vectors[i * pitch + first + j] = Scalar{all(i == j)};
        }
        team.sync();
    }

  public:
    JACOBI_FUNCTION Jacobi(const jacobi::Job& job, const Team& team, Real* memory) : Base(job, team, memory) {}

    // Leaves the eigenvalues of `matrix` on its diagonal. An entry whose square is negligible counts as zero.
    JACOBI_FUNCTION void diagonalise(Real negligible) const {
        if constexpr (Team::kDirect) {
            if (n > 3) return team.eigen(*this, negligible);
        }
        start_from_identity(0);
        bool moved = true;
        for (int sweep = 0; moved && sweep < kMaxSweeps; ++sweep) {
            moved = false;
            for (int round = 0; round < n; ++round) moved |= run_round(round, negligible);
        }
    }

    // `vectors` holds the scaled input X. This leaves its singular values in `reals` and, if gradients are wanted, [E X
    // | E] in `vectors`, where the unitary E makes the rows orthogonal. X is never squared, so small singular values
    // stay accurate.
    JACOBI_FUNCTION void orthogonalise(Real negligible) const {
        if constexpr (Team::kDirect) {
            if (n > 3) return team.singular(*this, negligible);
        }
        start_from_identity(length);
        bool moved = true;
        for (int sweep = 0; moved && sweep < kMaxSweeps; ++sweep) {
            team.sync();
            for (int i = team.rank; i < n; i += team.size) column[i].re = all(0);
            team.sync();
            for (int round = 0; round < n; ++round)
                for_each_pair(round, [&](int p, int q) { orthogonalise_pair(p, q, negligible); });
            moved = false;
            for (int i = 0; i < n; ++i) moved |= Team::any(column[i].re > 0.0);
        }
        for (int i = team.rank; i < n; i += team.size) {
            Real squares = all(0);
            for (int k = 0; k < length; ++k) squares += squared_modulus(vectors[i * pitch + k]);
            reals[i] = Team::sqrt(squares);
        }
        team.sync();
    }
};
