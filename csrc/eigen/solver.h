// The spectral solver. For each kind of job it reads the input, finds the spectrum, and writes the values and
// gradients.
#pragma once

#include "eigen/jacobi.h"
#include "eigen/rules.h"

template <class Team, bool kComplex>
class Solver : Jacobi<Team, kComplex> {
    using Base = Workspace<Team, kComplex>;
    using Base::all, Base::column, Base::job, Base::length, Base::matrix, Base::n, Base::pitch, Base::reals,
        Base::scales, Base::team, Base::vectors;
    using Real = typename Team::Real;
    using Scalar = Number<Real, kComplex>;
    static constexpr int kColumns = jacobi::kColumns;
    static constexpr double kNegligible = jacobi::kEpsilon * jacobi::kEpsilon / 4;  // as a share of the sum of squares
    static constexpr double kRounding = 0x1p-23;

    // With weights, each input row is a ket. A tall input is read transposed, so its kets are then the columns.
    JACOBI_FUNCTION bool weighs_rows() const { return job.weights.data && !this->is_tall(); }
    JACOBI_FUNCTION bool weighs_columns() const { return job.weights.data && this->is_tall(); }

    // The memory of a job with weights.
    JACOBI_FUNCTION Real* inverse_norms() const { return scales + n; }
    JACOBI_FUNCTION Real* roots() const { return scales + 2 * n; }
    JACOBI_FUNCTION PackedHermitian<Real, kComplex> unit_gram() const { return {scales + 3 * n, pitch}; }

    // Below its dtype's smallest normal number a ket counts as zero.
    JACOBI_FUNCTION auto is_zero(Real peak, Real squares) const {
        return job.input.is_double ? peak < 0x1p-1022 : squares < 0x1p-252;
    }

    JACOBI_FUNCTION void read_hermitian_part() const {
        for (int i = team.rank; i < n; i += team.size) {
            for (int j = i; j < n; ++j)
                matrix.set_upper(i, j,
                                 (this->read(i, j) * scales[i] + conjugate(this->read(j, i)) * scales[i]) * all(0.5));
        }
        team.sync();
    }

    // The factors of a column x that is a ket: x * scale * inverse_norm is its unit ket. A zero ket gets a weight of
    // zero.
    struct Ket {
        Real scale, inverse_norm, weight;
    };

    // Scales each column of the block in `vectors` to unit length.
    JACOBI_FUNCTION void normalise_columns(long long first, Ket (&kets)[kColumns]) const {
        JACOBI_UNROLL
        for (int k = 0; k < kColumns; ++k) {
            Real peak = all(0), squares = all(0);
            for (int i = 0; job.input.is_double && i < n; ++i)
                peak = larger(peak, largest_part(vectors[i * kColumns + k]));
            const Real scale = job.input.is_double ? 1.0 / Base::divisor_for(peak) : all(1);
            for (int i = 0; i < n; ++i) squares += squared_modulus(vectors[i * kColumns + k] * scale);
            const Real weight = first + k < length ? team.load(job.weights, length, first + k) : all(0);
            const auto zero = is_zero(peak, squares);
            kets[k] = {scale, zero ? all(0) : 1.0 / Team::sqrt(squares), zero ? all(0) : weight};
        }
        team.sync();
        for (int i = team.rank; i < n; i += team.size) {
            JACOBI_UNROLL
            for (int k = 0; k < kColumns; ++k)
                vectors[i * kColumns + k] = vectors[i * kColumns + k] * kets[k].scale * kets[k].inverse_norm;
        }
        team.sync();
    }

    template <bool kWeighted>
    JACOBI_FUNCTION void read_gram_matrix() const {
        for (int i = team.rank; i < n * pitch; i += team.size) matrix.data[i] = all(0);
        for (long long first = 0; first < length; first += kColumns) {
            Ket kets[kColumns];
            this->read_columns(first, vectors);
            if constexpr (kWeighted) normalise_columns(first, kets);
            for (int i = team.rank; i < n; i += team.size) {
                Scalar x[kColumns];
                JACOBI_UNROLL
                for (int k = 0; k < kColumns; ++k) {
                    x[k] = vectors[i * kColumns + k];
                    // A negative weight has no root, and gives NaN as it does for a wide input.
                    if constexpr (kWeighted) x[k] = x[k] * (kets[k].weight < 0.0 ? all(0) / all(0) : kets[k].weight);
                }
                for (int j = i; j < n; ++j) {
                    Scalar sum = matrix.upper(i, j);
                    JACOBI_UNROLL
                    for (int k = 0; k < kColumns; ++k) add_conjugate_product(sum, x[k], vectors[j * kColumns + k]);
                    matrix.set_upper(i, j, sum);
                }
            }
        }
        team.sync();
    }

    // Turns the Gram matrix of the rows into that of their unit kets times the roots of their weights. `reals` holds
    // the largest entry of each row.
    JACOBI_FUNCTION void weigh_gram_matrix() const {
        for (int i = team.rank; i < n; i += team.size) {
            const auto zero = is_zero(reals[i], matrix.diagonal(i));
            inverse_norms()[i] = zero ? all(0) : 1.0 / Team::sqrt(matrix.diagonal(i));
            roots()[i] = zero ? all(0) : Team::sqrt(team.load(job.weights, n, i));
        }
        team.sync();
        for (int i = team.rank; i < n; i += team.size) {
            for (int j = i; j < n; ++j) {
                const Scalar overlap = matrix.upper(i, j) * (inverse_norms()[i] * inverse_norms()[j]);
                unit_gram().set_upper(i, j, overlap), matrix.set_upper(i, j, overlap * (roots()[i] * roots()[j]));
            }
        }
        team.sync();
    }

    // Reads X X^H / |X|^2, and returns 1 / |X|^2 of the scaled input. Both are zero where X counts as zero.
    JACOBI_FUNCTION Real read_state() const {
        Real peak = all(1);
        if (!job.weights.data) peak = this->scale_alike();
        for (int i = team.rank; job.weights.data && i < n; i += team.size)
            reals[i] = weighs_rows() ? this->peak_of_row(i) : all(1), scales[i] = 1.0 / Base::divisor_for(reals[i]);
        weighs_columns() ? read_gram_matrix<true>() : read_gram_matrix<false>();
        if (weighs_rows()) weigh_gram_matrix();
        Real trace = all(0);
        for (int i = 0; i < n; ++i) trace += matrix.diagonal(i);
        const Real inverse = (job.weights.data ? trace < 0x1p-1022 : is_zero(peak, trace)) ? all(0) : 1.0 / trace;
        team.sync();
        for (int i = team.rank; i < n; i += team.size) {
            for (int j = i; j < n; ++j) matrix.set_upper(i, j, matrix.upper(i, j) * inverse);
        }
        team.sync();
        return inverse;
    }

    // Diagonalises the matrix. Returns one, or NaN if an entry is not finite.
    JACOBI_FUNCTION Real find_spectrum() const {
        Real total = all(0);
        for (int i = 0; i < n; ++i) {
            for (int j = kComplex ? 0 : i; j < n; ++j) total += matrix.data[i * pitch + j] * matrix.data[i * pitch + j];
        }
        team.sync();
        this->diagonalise(total * kNegligible);
        return 1.0 + total * 0.0;
    }

    // Replaces the matrix by V diag(slopes) V^H.
    JACOBI_FUNCTION void recombine() const {
        for (int i = team.rank; i < n; i += team.size) {
            for (int first = i; first < n; first += kColumns) {
                Scalar sums[kColumns] = {};
                const int last = n - 1 - first;
                for (int k = 0; k < n; ++k) {
                    const Scalar x = vectors[k * pitch + i] * reals[k];
                    JACOBI_UNROLL
                    for (int j = 0; j < kColumns; ++j)
                        add_conjugate_product(sums[j], x, vectors[k * pitch + first + (j < last ? j : last)]);
                }
                JACOBI_UNROLL
                for (int j = 0; j < kColumns; ++j)
                    if (j <= last) matrix.set_upper(i, first + j, sums[j]);
            }
        }
        team.sync();
    }

    // Writes the matrix times the scaled input, times a factor.
    JACOBI_FUNCTION void write_product(Real factor) const {
        for (long long first = 0; first < length; first += kColumns) {
            this->read_columns(first, vectors);
            for (int i = team.rank; i < n; i += team.size) {
                Scalar sums[kColumns];
                this->combine_rows([&](int j) { return matrix.entry(i, j); }, vectors, sums);
                JACOBI_UNROLL
                for (int k = 0; k < kColumns; ++k)
                    if (first + k < length) this->write(i, first + k, sums[k] * factor * scales[i]);
            }
        }
    }

    // With rho = sum_i p_i u_i u_i^H and F = f'(rho), both gradients follow from q_i = u_i^H F u_i: that of p_i is q_i,
    // and that of u_i is 2 p_i (F u_i - q_i u_i). Here q_i is summed over the eigenvectors of rho, which come from
    // those of the Gram matrix. Nothing is divided by a small weight, so a weight of zero gets its gradient too.
    JACOBI_FUNCTION void find_row_slopes(const SpectralSum<Real>& sum, Real factor) const {
        for (int i = team.rank; i < n; i += team.size) {
            Real slope = sum.null_slope;
            const Real weight = roots()[i] * roots()[i] * factor;
            const bool is_small = Team::any(inverse_norms()[i] * (1e-6 - weight) > 0.0);
            for (int k = 0; k < n; ++k) {
                Scalar overlap = {};
                for (int j = 0; is_small && j < n; ++j)
                    add_product(overlap, unit_gram().entry(i, j), vectors[k * pitch + j] * roots()[j]);
                const Real value = matrix.diagonal(k);
                // For a weight that is not small, the eigenvalue equation gives that sum directly.
                const Real share =
                    is_small ? squared_modulus(overlap) * factor / value
                             : squared_modulus(vectors[k * pitch + i]) * value / (weight > 0.0 ? weight : all(1));
                slope += value > sum.floor ? (reals[k] - sum.null_slope) * share : all(0);
            }
            column[i].re = slope;
            team.store(job.weight_slopes, n, i, (inverse_norms()[i] > 0.0 ? slope - sum.mean_slope : all(0)) * factor);
        }
        team.sync();
    }

    // Turns f' of the weighted Gram matrix into the matrix that maps the scaled rows to their gradients.
    JACOBI_FUNCTION void weigh_slopes(Real factor) const {
        for (int i = team.rank; i < n; i += team.size) {
            matrix.diagonal(i) -= column[i].re;
            for (int j = i; j < n; ++j) {
                const Real lengths = inverse_norms()[i] * inverse_norms()[j];
                matrix.set_upper(i, j, matrix.upper(i, j) * (roots()[i] * roots()[j] * factor) * lengths);
            }
        }
    }

    // Writes both gradients when the kets are columns. The matrix is then F itself, so F u is a plain product.
    JACOBI_FUNCTION void write_column_gradients(const SpectralSum<Real>& sum, Real factor) const {
        Scalar* const images = reinterpret_cast<Scalar*>(scales + n);  // F u, [n, kColumns]
        for (long long first = 0; first < length; first += kColumns) {
            Ket kets[kColumns];
            this->read_columns(first, vectors);
            normalise_columns(first, kets);
            for (int i = team.rank; i < n; i += team.size) {
                Scalar sums[kColumns];
                this->combine_rows([&](int j) { return matrix.entry(i, j); }, vectors, sums);
                JACOBI_UNROLL
                for (int k = 0; k < kColumns; ++k) images[i * kColumns + k] = sums[k];
            }
            team.sync();
            JACOBI_UNROLL
            for (int k = 0; k < kColumns; ++k) {
                if (first + k >= length) break;
                Real slope = all(0);
                for (int i = 0; i < n; ++i) slope += real_dot(images[i * kColumns + k], vectors[i * kColumns + k]);
                const Real weight_slope = (kets[k].inverse_norm > 0.0 ? slope - sum.mean_slope : all(0)) * factor;
                if (team.rank == 0) team.store(job.weight_slopes, length, first + k, weight_slope);
                const Real size = 2.0 * kets[k].weight * factor * kets[k].inverse_norm * kets[k].scale;
                for (int i = team.rank; i < n; i += team.size)
                    this->write(i, first + k, (images[i * kColumns + k] - vectors[i * kColumns + k] * slope) * size);
            }
        }
    }

    // Whether rounding the entries twice to single precision could have made singular value i, as it does where two
    // rows are multiples of each other. With its singular vectors u and v, that moves it by at most 2^-23 |u|' |X| |v|.
    JACOBI_FUNCTION auto is_rounding(int i) const {
        Real reach = all(0);  // times the singular value, since the rows of E X have that length
        for (int j = 0; j < n; ++j) {
            for (int k = 0; k < length; ++k) {
                const Real sides = squared_modulus(vectors[i * pitch + length + j] * vectors[i * pitch + k]);
                reach += Team::sqrt(sides * squared_modulus(this->read(j, k) * scales[j]));
            }
        }
        return reals[i] * reals[i] <= reach * kRounding;
    }

    JACOBI_FUNCTION void run_nuclear_norm() const {
        const Real unit = Base::divisor_for(this->scale_alike());
        for (int i = team.rank; i < n; i += team.size) {
            column[i].re = all(0);
            for (int k = 0; k < length; ++k)
                column[i].re += squared_modulus(vectors[i * pitch + k] = this->read(i, k) * scales[i]);
        }
        team.sync();
        Real squares = all(0), total = all(0), floor = all(0);
        for (int i = 0; i < n; ++i) squares += column[i].re;
        this->orthogonalise(squares * kNegligible);
        for (int i = 0; i < n; ++i) total += reals[i], floor = larger(floor, reals[i] * (4 * n * jacobi::kEpsilon));
        const Real one = 1.0 + squares * 0.0;
        if (team.rank == 0) team.store(job.values, 1, 0, total * unit * one);
        if (!job.matrices.data) return;
        team.sync();
        for (int i = team.rank; i < n; i += team.size) {
            column[i].re = reals[i] > floor ? 1.0 / reals[i] : all(0);
            const auto is_small = (reals[i] > floor) & (reals[i] * reals[i] <= squares * (kRounding * kRounding));
            if (!job.input.is_double && Team::any(is_small)) column[i].re = is_rounding(i) ? all(0) : column[i].re;
        }
        team.sync();
        for (int i = team.rank; i < n; i += team.size) {
            const Real inverse = column[i].re * one;
            for (int j = 0; j < n; ++j) vectors[i * pitch + length + j] = vectors[i * pitch + length + j] * inverse;
        }
        team.sync();
        // The gradient is E^H diag(1 / values) E X. A block may read past the end of X into E, but those sums are
        // dropped.
        for (int i = team.rank; i < n; i += team.size) {
            for (int first = 0; first < length; first += kColumns) {
                Scalar sums[kColumns];
                const auto left = [&](int j) { return conjugate(vectors[j * pitch + length + i]); };
                this->combine_rows(left, vectors + first, sums, pitch);
                JACOBI_UNROLL
                for (int k = 0; k < kColumns; ++k)
                    if (first + k < length) this->write(i, first + k, sums[k]);
            }
        }
    }

  public:
    JACOBI_FUNCTION Solver(const jacobi::Job& job, const Team& team, Real* memory)
        : Jacobi<Team, kComplex>(job, team, memory) {}

    JACOBI_FUNCTION void run() const {
        if (job.kind == jacobi::kNuclearNorm) return run_nuclear_norm();
        const bool is_state = job.kind == jacobi::kEntanglement;
        Real unit = all(1), inverse_trace = all(1);
        if (is_state) inverse_trace = read_state();
        else unit = Base::divisor_for(this->scale_alike()), read_hermitian_part();
        const Real one = find_spectrum();
        if (job.kind == jacobi::kEigen) {
            for (int i = team.rank; i < n; i += team.size) {
                team.store(job.values, n, i, matrix.diagonal(i) * unit * one);
                for (int j = 0; job.matrices.data && j < n; ++j) this->write(i, j, vectors[j * pitch + i] * one);
            }
            return;
        }
        const SpectralSum<Real> sum = apply_rule<Team, kComplex>(*this, unit);
        const Real value = sum.value * one;  // for a state it can be negative only by rounding
        if (team.rank == 0) team.store(job.values, 1, 0, is_state ? (value <= 0.0 ? all(0) : value) : value);
        if (!job.matrices.data) return;
        const Real factor = inverse_trace * one;
        if (weighs_rows()) find_row_slopes(sum, factor);
        recombine();
        if (weighs_columns()) return write_column_gradients(sum, factor);
        if (weighs_rows()) weigh_slopes(factor);
        for (int i = team.rank; !job.weights.data && i < n; i += team.size) {
            if (is_state) matrix.diagonal(i) -= sum.mean_slope;  // the gradient of the division by the trace
            for (int j = 0; !is_state && j < n; ++j) this->write(i, j, matrix.entry(i, j) * one);
        }
        if (is_state) write_product(weighs_rows() ? all(2) : 2.0 * factor);
    }
};
