// Spectra of small Hermitian matrices by cyclic Jacobi rotations, in double precision.
//
// This is all the arithmetic, for the CPU and for CUDA. A Team says how it meets the machine:
//
//   Real                     one double, or a vector that holds the same entry of several matrices
//   rank, size, sync()       the threads that share the work and its memory; each takes every size-th row
//   load(), store()          a real or complex number at the same place in each of the team's matrices
//   any(), sqrt(), log()     over the lanes of a Real
//   solve_directly()         diagonalises by a quicker way if the team has one, and says whether it did
//
// Include it after jacobi_job.h, inside the namespace of a SIMD level or of the GPU's team.

template <class Team>
class Solver {
    using Real = typename Team::Real;
    using Job = jacobi::Job;
    static constexpr int kMaxSweeps = 60;  // convergence is quadratic and takes about ten
    static constexpr int kColumns = jacobi::kColumns;
    static constexpr double kEpsilon = 0x1p-52;
    struct Complex {
        Real re, im;
    };

    const Job job;
    const Team team;
    const int n, pitch;
    const long long length;  // of the input's longer side
    Real* const packed;      // a Hermitian matrix: real parts from the diagonal up, imaginary parts below it
    Complex* const vectors;  // eigenvector j is row j
    Complex* const column;   // n numbers that the threads pass to each other
    Real* const reals;       // and n more

    JACOBI_FUNCTION static Real all(double x) { return Real{} + x; }
    JACOBI_FUNCTION static Real larger(Real x, Real y) { return x > y ? x : y; }
    JACOBI_FUNCTION static Real magnitude(Real x) { return larger(x, -x); }

    JACOBI_FUNCTION Real& diagonal(int i) const { return packed[i * pitch + i]; }

    JACOBI_FUNCTION Complex entry(int i, int j) const {
        if (i < j) return {packed[i * pitch + j], packed[j * pitch + i]};
        return {packed[j * pitch + i], i == j ? all(0) : -packed[i * pitch + j]};
    }

    JACOBI_FUNCTION void set_entry(int i, int j, Complex z) const {
        if (i < j) {
            packed[i * pitch + j] = z.re, packed[j * pitch + i] = z.im;
        } else {
            packed[i * pitch + j] = -z.im, packed[j * pitch + i] = z.re;  // on the diagonal the second write stands
        }
    }

    // A tall input is read as its transpose, whose Gram matrix is smaller and has the same spectrum.
    JACOBI_FUNCTION long long place(int i, long long k) const {
        return job.rows <= job.columns ? i * job.columns + k : k * job.columns + i;
    }

    JACOBI_FUNCTION Complex read(long long at, Real scale) const {
        Real re, im;
        team.load(job.input, n * length, at, re, im);
        return {re * scale, im * scale};
    }

    JACOBI_FUNCTION void write(long long at, Complex z, Real scale) const {
        team.store(job.matrices, n * length, at, z.re * scale, z.im * scale);
    }

    // The largest part of any entry.
    JACOBI_FUNCTION Real find_peak() const {
        for (int i = team.rank; i < n; i += team.size) {
            reals[i] = all(0);
            for (long long k = 0; k < length; ++k) {
                const Complex z = read(place(i, k), all(1));
                reals[i] = larger(reals[i], larger(magnitude(z.re), magnitude(z.im)));
            }
        }
        team.sync();
        Real peak = all(0);
        for (int i = 0; i < n; ++i) peak = larger(peak, reals[i]);
        return peak;
    }

    JACOBI_FUNCTION void read_hermitian_part(Real scale) const {
        for (int i = team.rank; i < n; i += team.size) {
            for (int j = i; j < n; ++j) {
                const Complex upper = read(place(i, j), scale), lower = read(place(j, i), scale);
                set_entry(i, j, {(upper.re + lower.re) * 0.5, (upper.im - lower.im) * 0.5});
            }
        }
    }

    // The input's columns from `first` on go where the eigenvectors do, four to a row. Those past the end are zero.
    JACOBI_FUNCTION void read_columns(long long first, Real scale) const {
        team.sync();
        for (int i = team.rank; i < n; i += team.size)
            for (int k = 0; k < kColumns; ++k)
                vectors[i * kColumns + k] =
                    first + k < length ? read(place(i, first + k), scale) : Complex{all(0), all(0)};
        team.sync();
    }

    JACOBI_FUNCTION void read_gram_matrix(Real scale) const {
        for (int i = team.rank; i < n * pitch; i += team.size) packed[i] = all(0);
        for (long long first = 0; first < length; first += kColumns) {
            read_columns(first, scale);
            for (int i = team.rank; i < n; i += team.size) {
                Complex x[kColumns];
                JACOBI_UNROLL
                for (int k = 0; k < kColumns; ++k) x[k] = vectors[i * kColumns + k];
                for (int j = i; j < n; ++j) {
                    Real re = packed[i * pitch + j], im = packed[j * pitch + i];
                    JACOBI_UNROLL
                    for (int k = 0; k < kColumns; ++k) {
                        const Complex y = vectors[j * kColumns + k];
                        re += x[k].re * y.re, im += x[k].im * y.re, re += x[k].im * y.im, im -= x[k].re * y.im;
                    }
                    packed[j * pitch + i] = im, packed[i * pitch + j] = re;  // on the diagonal the second write stands
                }
            }
        }
        team.sync();
    }

    // (x, y) times the unitary [[c, s], [-conj(s), c]].
    JACOBI_FUNCTION static void turn(Complex& first, Complex& second, Real c, Complex s) {
        const Complex x = first, y = second;
        first = {c * x.re - s.re * y.re - s.im * y.im, c * x.im - s.re * y.im + s.im * y.re};
        second = {c * y.re + s.re * x.re - s.im * x.im, c * y.im + s.re * x.im + s.im * x.re};
    }

    struct Rotation {
        Real c;
        Complex s;
        Real shift;  // what moves from the first diagonal entry to the second
    };

    // The rotation that makes the Hermitian [[first, a], [conj(a), second]] diagonal. A lane that is not active turns
    // by exactly the identity, so a matrix gets the same numbers whichever others lie beside it.
    template <class Flags>
    JACOBI_FUNCTION static Rotation rotation_for(Real first, Real second, Complex a, Flags active) {
        const Real square = a.re * a.re + a.im * a.im, zero = all(0), half_gap = (second - first) * 0.5;
        const Real radius = Team::sqrt(half_gap * half_gap + square), reach = magnitude(half_gap) + radius;
        const Real inverse = 1.0 / Team::sqrt(2.0 * radius * reach), lean = half_gap < 0.0 ? -inverse : inverse;
        return {active ? reach * inverse : all(1),
                {active ? a.re * lean : zero, active ? a.im * lean : zero},
                active ? 2.0 * radius * inverse * lean * square : zero};
    }

    // Find the rotation that zeroes the entry (p, q), p < q, apply it to that 2 x 2 block, and leave its c and s at p.
    JACOBI_FUNCTION void aim(int p, int q, Real negligible) const {
        const Complex a = entry(p, q);
        const auto active = a.re * a.re + a.im * a.im > negligible;
        const Rotation rotation = rotation_for(diagonal(p), diagonal(q), a, active);
        diagonal(p) -= rotation.shift, diagonal(q) += rotation.shift;
        set_entry(p, q, {active ? all(0) : a.re, active ? all(0) : a.im});
        reals[p] = rotation.c, column[p] = rotation.s;
    }

    // Turn the entries (k, p) and (k, q). Those below the diagonal are stored as their conjugates.
    template <bool kBelowP, bool kBelowQ>
    JACOBI_FUNCTION void turn_row(int k, int p, int q, Real c, Complex s) const {
        Real *row = packed + k * pitch, *down = packed + k;
        Real &kp = row[p], &pk = down[p * pitch], &kq = row[q], &qk = down[q * pitch];
        Complex x = {kBelowP ? pk : kp, kBelowP ? -kp : pk}, y = {kBelowQ ? qk : kq, kBelowQ ? -kq : qk};
        turn(x, y, c, s);
        kp = kBelowP ? -x.im : x.re, pk = kBelowP ? x.re : x.im;
        kq = kBelowQ ? -y.im : y.re, qk = kBelowQ ? y.re : y.im;
    }

    // Apply that rotation to the rest of the matrix and to the eigenvectors. Say whether it moved anything.
    JACOBI_FUNCTION bool rotate(int p, int q) const {
        const Real c = reals[p];
        const Complex s = column[p];
        if (!Team::any(magnitude(s.re) + magnitude(s.im) > 0.0)) return false;
        for (int k = team.rank; k < p; k += team.size) turn_row<false, false>(k, p, q, c, s);
        for (int k = p + 1 + team.rank; k < q; k += team.size) turn_row<true, false>(k, p, q, c, s);
        for (int k = q + 1 + team.rank; k < n; k += team.size) turn_row<true, true>(k, p, q, c, s);
        if (job.matrices) {
            for (int k = team.rank; k < n; k += team.size) turn(vectors[p * pitch + k], vectors[q * pitch + k], c, s);
        }
        team.sync();
        return true;
    }

    // The pairs with p + q = round (mod n) share no index, so they can be taken side by side.
    template <class Body>
    JACOBI_FUNCTION void for_each_pair(int round, const Body& body) const {
        const int low = (round + 1) / 2, pairs = low + (n - 1 - round) / 2;
        for (int pair = team.rank; pair < pairs; pair += team.size) {
            const int p = pair < low ? pair : pair - low + round + 1;
            body(p, pair < low ? round - p : round + n - p);
        }
        team.sync();
    }

    JACOBI_FUNCTION bool run_round(int round, Real negligible) const {
        for_each_pair(round, [&](int p, int q) { aim(p, q, negligible); });
        const int low = (round + 1) / 2;
        bool moved = false;
        for (int p = 0; p < low; ++p) moved |= rotate(p, round - p);
        for (int p = round + 1; 2 * p < round + n; ++p) moved |= rotate(p, round + n - p);
        team.sync();
        return moved;
    }

    // Returns one, or NaN if an entry is not finite.
    JACOBI_FUNCTION Real diagonalise() const {
        for (int i = team.rank; i < n; i += team.size) {
            for (int j = 0; j < n; ++j) vectors[i * pitch + j] = {all(i == j), all(0)};
        }
        team.sync();
        Real total = all(0);
        for (int i = 0; i < n; ++i) {
            for (int j = 0; j < n; ++j) total += packed[i * pitch + j] * packed[i * pitch + j];
        }
        team.sync();
        const Real negligible = total * (kEpsilon * kEpsilon / 4);
        bool moved = !team.solve_directly(n, pitch, packed, job.matrices ? &vectors->re : nullptr, negligible);
        for (int sweep = 0; moved && sweep < kMaxSweeps; ++sweep) {
            moved = false;
            for (int round = 0; round < n; ++round) moved |= run_round(round, negligible);
        }
        return 1.0 + total * 0.0;
    }

    // Sum the job's function over the eigenvalues, which are `unit` times the diagonal, and leave its slopes in reals.
    // What is within rounding of zero counts as zero. These are the rules of qlayers/ops/.
    JACOBI_FUNCTION Real sum_function(Real unit) const {
        Real floor = all(0), total = all(0);
        for (int i = 0; i < n; ++i) floor = larger(floor, magnitude(diagonal(i)));
        floor *= 4 * n * kEpsilon;
        const Real log_unit = Team::log(unit);
        for (int i = team.rank; i < n; i += team.size) {
            const Real x = diagonal(i);
            if (job.kind == jacobi::kTraceNorm) {
                reals[i] = x > floor ? all(1) : x < -floor ? all(-1) : all(0);
                column[i].re = reals[i] * x;
            } else if (job.kind == jacobi::kRootTrace) {
                const Real inverse = x > floor ? 1.0 / (Team::sqrt(x) * Team::sqrt(unit)) : all(0);
                reals[i] = inverse * 0.5, column[i].re = x * inverse;
            } else {
                const Real logarithm = Team::log(larger(x, floor)) + log_unit;
                reals[i] = floor > 0.0 ? -1.0 - logarithm : all(0);
                column[i].re = x > floor ? -x * logarithm : all(0);
            }
        }
        team.sync();
        for (int i = 0; i < n; ++i) total += column[i].re;
        return total * unit;
    }

    // Replace the matrix by V diag(slopes) V^H + offset I.
    JACOBI_FUNCTION void recombine(Real offset) const {
        for (int i = team.rank; i < n; i += team.size) {
            for (int first = i; first < n; first += kColumns) {
                Complex sums[kColumns] = {};
                const int last = n - 1 - first;
                for (int k = 0; k < n; ++k) {
                    const Complex x = {vectors[k * pitch + i].re * reals[k], vectors[k * pitch + i].im * reals[k]};
                    JACOBI_UNROLL
                    for (int j = 0; j < kColumns; ++j) {
                        const Complex y = vectors[k * pitch + first + (j < last ? j : last)];
                        sums[j].re += x.re * y.re, sums[j].im += x.im * y.re, sums[j].re += x.im * y.im,
                            sums[j].im -= x.re * y.im;
                    }
                }
                JACOBI_UNROLL
                for (int j = 0; j < kColumns; ++j)
                    if (j <= last)
                        set_entry(i, first + j, {first + j == i ? sums[j].re + offset : sums[j].re, sums[j].im});
            }
        }
        team.sync();
    }

    // Write the matrix times the scaled input, times a factor.
    JACOBI_FUNCTION void write_product(Real scale, Real factor) const {
        for (long long first = 0; first < length; first += kColumns) {
            read_columns(first, scale);
            for (int i = team.rank; i < n; i += team.size) {
                Complex sums[kColumns] = {};
                for (int j = 0; j < n; ++j) {
                    const Complex w = entry(i, j);
                    JACOBI_UNROLL
                    for (int k = 0; k < kColumns; ++k) {
                        const Complex x = vectors[j * kColumns + k];
                        sums[k].re += w.re * x.re, sums[k].im += w.re * x.im, sums[k].re -= w.im * x.im,
                            sums[k].im += w.im * x.re;
                    }
                }
                JACOBI_UNROLL
                for (int k = 0; k < kColumns; ++k)
                    if (first + k < length)
                        write(place(i, first + k), {sums[k].re * factor, sums[k].im * factor}, scale);
            }
        }
    }

    JACOBI_FUNCTION Real squared_length(int i) const {
        Real sum = all(0);
        for (const Complex* x = vectors + i * pitch; x < vectors + i * pitch + length; ++x)
            sum += x->re * x->re + x->im * x->im;
        return sum;
    }

    // Leaves a nonzero mark in column[p] if the rows turn.
    JACOBI_FUNCTION void orthogonalise(int p, int q, Real negligible) const {
        Real first = all(0), second = all(0);
        Complex a = {all(0), all(0)};
        for (int k = 0; k < length; ++k) {
            const Complex x = vectors[p * pitch + k], y = vectors[q * pitch + k];
            first += x.re * x.re + x.im * x.im, second += y.re * y.re + y.im * y.im;
            a.re += x.re * y.re + x.im * y.im, a.im += x.re * y.im - x.im * y.re;
        }
        const Real limit = first * second * (4 * length * kEpsilon * kEpsilon);
        const auto active = (a.re * a.re + a.im * a.im > limit) & (first > negligible) & (second > negligible);
        if (!Team::any(active)) return;
        const Rotation rotation = rotation_for(first, second, a, active);
        const int width = job.matrices ? length + n : length;
        for (int k = 0; k < width; ++k) turn(vectors[p * pitch + k], vectors[q * pitch + k], rotation.c, rotation.s);
        column[p].re = all(1);
    }

    // Rows [X | I] turn until those of X are orthogonal. No square of X is formed, so small singular values survive.
    JACOBI_FUNCTION void run_nuclear_norm(Real unit) const {
        for (int i = team.rank; i < n; i += team.size) {
            for (int k = 0; k < length; ++k) vectors[i * pitch + k] = read(place(i, k), 1.0 / unit);
            for (int j = 0; j < n; ++j) vectors[i * pitch + length + j] = {all(i == j), all(0)};
        }
        team.sync();
        Real squares = all(0), total = all(0), floor = all(0);
        for (int i = 0; i < n; ++i) squares += squared_length(i);
        bool moved = true;
        for (int sweep = 0; moved && sweep < kMaxSweeps; ++sweep) {
            team.sync();
            for (int i = team.rank; i < n; i += team.size) column[i].re = all(0);
            team.sync();
            for (int round = 0; round < n; ++round)
                for_each_pair(round, [&](int p, int q) { orthogonalise(p, q, squares * (kEpsilon * kEpsilon / 4)); });
            moved = false;
            for (int i = 0; i < n; ++i) moved |= Team::any(column[i].re > 0.0);
        }
        for (int i = team.rank; i < n; i += team.size) reals[i] = Team::sqrt(squared_length(i));
        team.sync();
        for (int i = 0; i < n; ++i) total += reals[i], floor = larger(floor, reals[i] * (4 * n * kEpsilon));
        const Real one = 1.0 + squares * 0.0;
        if (team.rank == 0) team.store(job.values, 1, 0, total * unit * one);
        if (!job.matrices) return;
        for (int i = team.rank; i < n; i += team.size) column[i].re = reals[i] > floor ? 1.0 / reals[i] : all(0);
        team.sync();
        for (int i = team.rank; i < n; i += team.size) {
            for (int k = 0; k < length; ++k) {
                Complex sum = {all(0), all(0)};
                for (int j = 0; j < n; ++j) {
                    const Complex e = vectors[j * pitch + length + i], w = vectors[j * pitch + k];
                    sum.re += column[j].re * (e.re * w.re + e.im * w.im);
                    sum.im += column[j].re * (e.re * w.im - e.im * w.re);
                }
                write(place(i, k), sum, one);
            }
        }
    }

  public:
    JACOBI_FUNCTION Solver(const Job& job, const Team& team, Real* workspace)
        : job(job),
          team(team),
          n(job.side()),
          pitch(job.pitch()),
          length(job.rows + job.columns - n),
          packed(workspace),
          vectors(reinterpret_cast<Complex*>(packed + (job.kind == jacobi::kNuclearNorm ? 0 : n * pitch))),
          column(vectors + n * pitch),
          reals(reinterpret_cast<Real*>(column + n)) {}

    JACOBI_FUNCTION void run() const {
        const bool gram = job.kind == jacobi::kEntanglement;
        // Dividing by the peak keeps fourth powers in range, as they are anyway for single-precision input.
        const Real peak = job.is_double ? find_peak() : all(1);
        Real unit = peak < 0x1p-1022 ? all(0x1p-1022) : peak > 0x1p1022 ? all(0x1p1022) : peak;
        if (job.kind == jacobi::kNuclearNorm) return run_nuclear_norm(unit);
        const Real scale = 1.0 / unit;
        if (gram) {
            read_gram_matrix(scale);
        } else {
            read_hermitian_part(scale);
        }
        const Real one = diagonalise();
        if (job.kind == jacobi::kEigen) {
            for (int i = team.rank; i < n; i += team.size) {
                team.store(job.values, n, i, diagonal(i) * unit * one);
                for (int j = 0; job.matrices && j < n; ++j) write(place(i, j), vectors[j * pitch + i], one);
            }
            return;
        }
        Real kept = one;
        if (gram) {
            Real trace = all(0);
            for (int i = 0; i < n; ++i) trace += diagonal(i);
            // Below the dtype's smallest normal number a ket counts as zero.
            const auto zero = job.is_double ? peak < 0x1p-1022 : trace < 0x1p-252;
            unit = zero ? all(1) : 1.0 / trace;
            kept = zero ? one * 0.0 : one;
        }
        Real value = sum_function(unit) * kept;
        if (gram) value = value < 0.0 ? all(0) : value;
        if (team.rank == 0) team.store(job.values, 1, 0, value);
        if (!job.matrices) return;
        recombine(gram ? 1.0 - value : all(0));  // the offset is the share of the division by the trace
        if (gram) return write_product(scale, 2.0 * unit * kept);
        for (int i = team.rank; i < n; i += team.size) {
            for (int j = 0; j < n; ++j) write(place(i, j), entry(i, j), one);
        }
    }
};
