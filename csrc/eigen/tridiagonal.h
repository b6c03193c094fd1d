// Eigenvalues and eigenvectors by Householder reflections and implicit QL steps, one matrix in each lane. Past a few
// rows this takes a tenth of the work of Jacobi's rotations. A lane that has converged moves by exactly the identity.

template <class Team>
class Tridiagonal {
    using Real = typename Team::Real;
    struct Complex {
        Real re, im;
    };
    static constexpr int kMaxSteps = 60;  // for one eigenvalue; it takes about two

    const int n, pitch;
    Real* const packed;      // the matrix as `Solver` holds it, and then the eigenvectors of the tridiagonal one
    Complex* const vectors;  // null if they are not wanted
    Complex *const triangle, *const work, *const phases;
    Real *const diagonal, *const beside, *const taus;

    static INLINE Real all(double x) { return Real{} + x; }
    static INLINE Real magnitude(Real x) { return x < 0.0 ? -x : x; }
    static INLINE Complex times(Complex x, Complex y) { return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re}; }
    // total += x y, and total += x conj(y).
    static INLINE void add(Complex& total, Complex x, Complex y) {
        total.re += x.re * y.re, total.im += x.re * y.im, total.re -= x.im * y.im, total.im += x.im * y.re;
    }
    static INLINE void add_conjugate(Complex& total, Complex x, Complex y) { add(total, x, {y.re, -y.im}); }

    // Row i of the upper triangle, indexed by column. Once it is reduced it holds its reflection's vector.
    Complex* row(int i) const { return triangle + i * n - i * (i + 1) / 2; }

    void reflect(int k, Real negligible) const {
        Complex* const v = row(k);
        Real squares = all(0);
        for (int j = k + 1; j < n; ++j) v[j].im = -v[j].im, squares += v[j].re * v[j].re + v[j].im * v[j].im;
        const auto active = squares > negligible;
        const Real norm = active ? Team::sqrt(squares) : all(0),
                   head_square = v[k + 1].re * v[k + 1].re + v[k + 1].im * v[k + 1].im;
        const auto has_phase = active & (head_square > 0x1p-900);
        const Real head = Team::sqrt(head_square);
        const Complex phase = {has_phase ? v[k + 1].re / head : all(1), has_phase ? v[k + 1].im / head : all(0)};
        const Real tau = taus[k] = active ? 1.0 / (norm * (norm + head)) : all(0);
        v[k + 1] = {v[k + 1].re + phase.re * norm, v[k + 1].im + phase.im * norm};
        beside[k] = norm, phases[k + 1] = times(phases[k], {-phase.re, -phase.im});
        for (int i = k + 1; i < n; ++i) work[i] = {all(0), all(0)};
        Real along = all(0);
        for (int i = k + 1; i < n; ++i) {
            const Complex *const a = row(i), own = v[i];
            Complex total = {work[i].re + a[i].re * own.re, work[i].im + a[i].re * own.im}, other = {};
            for (int j = i + 1; j < n; ++j) {
                total.re += a[j].re * v[j].re, total.im += a[j].re * v[j].im;
                other.re += a[j].im * v[j].im, other.im += a[j].im * v[j].re;
                add_conjugate(work[j], own, a[j]);
            }
            work[i] = {(total.re - other.re) * tau, (total.im + other.im) * tau};
            along += own.re * work[i].re + own.im * work[i].im;
        }
        along *= tau * 0.5;
        for (int i = k + 1; i < n; ++i) work[i] = {along * v[i].re - work[i].re, along * v[i].im - work[i].im};
        for (int i = k + 1; i < n; ++i) {
            Complex *const a = row(i), own = v[i], image = work[i];
            for (int j = i; j < n; ++j) {
                Complex entry = a[j];
                add_conjugate(entry, own, work[j]), add_conjugate(entry, image, v[j]);
                a[j] = entry;
            }
        }
    }

    // One step toward the eigenvalue at l, in each active lane over the rows up to that lane's first split.
    template <class Flags>
    void step(int l, Flags active, Real tolerance) const {
        Real *const d = diagonal, *const e = beside, end = all(n - 1);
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
            Real *const upper = packed + i * pitch, *const under = upper + pitch;
            for (int k = 0; vectors && k < n; ++k) {
                const Real x = upper[k], y = under[k];
                upper[k] = cosine * x - sine * y, under[k] = sine * x + cosine * y;
            }
        }
        d[l] -= p, e[l] = active ? g : e[l];
    }

    // Takes two eigenvectors of the tridiagonal matrix back through the reflections.
    void restore(Complex* first, Complex* second) const {
        for (int k = n - 2; k >= 0; --k) {
            const Complex* const v = row(k);
            Complex a = {}, b = {};
            for (int j = k + 1; j < n; ++j) add_conjugate(a, first[j], v[j]), add_conjugate(b, second[j], v[j]);
            a = {-a.re * taus[k], -a.im * taus[k]}, b = {-b.re * taus[k], -b.im * taus[k]};
            for (int j = k + 1; j < n; ++j) {
                Complex x = first[j], y = second[j];
                add(x, a, v[j]), add(y, b, v[j]);
                first[j] = x, second[j] = y;
            }
        }
    }

  public:
    static int reals(int n) { return n * (n + 1) + 7 * n; }

    Tridiagonal(int n, int pitch, Real* packed, Real* vectors, Real* spare)
        : n(n),
          pitch(pitch),
          packed(packed),
          vectors(reinterpret_cast<Complex*>(vectors)),
          triangle(reinterpret_cast<Complex*>(spare)),
          work(triangle + n * (n + 1) / 2),
          phases(work + n),
          diagonal(reinterpret_cast<Real*>(phases + n)),
          beside(diagonal + n),
          taus(beside + n) {}

    // Leaves the eigenvalues on the diagonal, and eigenvector j in row j. An entry is negligible below this square.
    void run(Real negligible) const {
        for (int i = 0; i < n; ++i) {
            row(i)[i] = {packed[i * pitch + i], all(0)};
            for (int j = i + 1; j < n; ++j) row(i)[j] = {packed[i * pitch + j], packed[j * pitch + i]};
        }
        phases[0] = {all(1), all(0)}, beside[n - 1] = all(0);
        for (int k = 0; k + 1 < n; ++k) reflect(k, negligible);
        for (int i = 0; i < n; ++i) {
            diagonal[i] = row(i)[i].re;
            for (int j = 0; vectors && j < n; ++j) packed[i * pitch + j] = all(i == j);
        }
        const Real tolerance = Team::sqrt(negligible);
        for (int l = 0; l + 1 < n; ++l)
            for (int count = 0; count < kMaxSteps && Team::any(magnitude(beside[l]) > tolerance); ++count)
                step(l, magnitude(beside[l]) > tolerance, tolerance);
        for (int i = 0; vectors && i < n; ++i)
            for (int j = 0; j < n; ++j)
                vectors[i * pitch + j] = {packed[i * pitch + j] * phases[j].re, packed[i * pitch + j] * phases[j].im};
        for (int i = 0; vectors && i < n; i += 2)
            restore(vectors + i * pitch, vectors + std::min(i + 1, n - 1) * pitch);
        for (int i = 0; i < n; ++i) packed[i * pitch + i] = diagonal[i];
    }
};
