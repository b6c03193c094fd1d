// The steps ρ → Σ_k K_k ρ K_k† of a scan, on packed matrices S = Re ρ + Im ρ.
//
// With R = Kᵀ, half a step is U = (Sᵀ − iS) R, and the other half adds Re(U†R) to the result: six real products, where
// complex matrices take eight. The adjoint step is the same with R = conj(K), and its half U gives the gradient of K as
// conj(U) (S − iSᵀ). Only right operands are read as vectors, so they are packed once, and no state is moved.
// The file that includes this names the type `Real` of the states, and of the vectors.

struct Scalars {
    const Real* data;
    Index row_step, term_step;
    INLINE Real operator()(Index row, Index term) const { return data[row * row_step + term * term_step]; }
};

// The products of one sequence. A right operand lies in panels of W columns, each row as W real and W imaginary parts.
class Stepper {
  public:
    static Index panel_floats(Index dim) { return 2 * dim * padded(dim); }
    static Index spare_floats(Index dim, Index count) { return count * dim * pitch_of(dim) + panel_floats(dim); }

    Stepper(Index dim, Index count, int threads, Real* spare)
        : dim_(dim), count_(count), threads_(threads), state_panels_(spare), halves_(spare + panel_floats(dim)) {}

    // Runs put(offset, a vector of the result, how many of it are valid). That may overwrite the state.
    template <class Put>
    void step(const Real* state, const Real* operators, const Put& put) const {
        const Index dim = dim_, count = count_, pitch = pitch_of(dim), half = padded(dim), size = panel_floats(dim);
        Real* const halves = halves_;
        for_each_tile([=](auto& totals, Index top, Index left) __attribute__((always_inline)) {
            for (Index k = 0; k < count; ++k) {
                multiply(totals, {state + top, 1, dim}, {state + top * dim, dim, 1},
                         operators + k * size + 2 * left * dim, dim);
                Real* target = halves + (k * dim + top) * pitch + left;
#pragma GCC unroll 8
                for (Complex& total : totals) store(target, total.re), store(target + half, total.im), target += pitch;
            }
        });
        for_each_tile([=](auto& totals, Index top, Index left) __attribute__((always_inline)) {
            constexpr int height = sizeof(totals) / sizeof(Complex);
#pragma GCC unroll 8
            for (Complex& total : totals) total = Complex{};
            const Real* u = halves + top;
            for (Index k = 0; k < count; ++k) {
                const Real* r = operators + k * size + 2 * left * dim;
                for (Index j = 0; j < dim; ++j, u += pitch, r += 2 * W) {
                    const Vec re = load(r), im = load(r + W);
#pragma GCC unroll 8
                    for (int i = 0; i < height; ++i) totals[i].re += u[i] * re, totals[i].im += u[half + i] * im;
                }
            }
#pragma GCC unroll 8
            for (int i = 0; i < height; ++i) put((top + i) * dim + left, totals[i].re + totals[i].im, dim - left);
        });
    }

    // After an adjoint step, add the operators' gradients to panels. `before` is the state that the step had acted on.
    void add_gradients(const Real* before, Real* gradients) const {
        const Index dim = dim_, count = count_, pitch = pitch_of(dim), half = padded(dim), size = panel_floats(dim);
        const Real *const halves = halves_, *const panels = state_panels_;
        for (Index left = 0; left < dim; left += W) {
            for (Index top = 0; top < dim; top += W) {
                Vec square[W];
#pragma GCC unroll 16
                for (int i = 0; i < W; ++i)
                    square[i] = left + i < dim ? load(before + (left + i) * dim + top, dim - top) : Vec{};
                transpose(square);
                Real* const target = state_panels_ + 2 * (left * dim + top * W);
#pragma GCC unroll 16
                for (int i = 0; i < W; ++i) {
                    if (top + i >= dim) break;
                    store(target + 2 * i * W, load(before + (top + i) * dim + left, dim - left));
                    store(target + 2 * i * W + W, -square[i]);
                }
            }
        }
        for_each_tile([=](auto& totals, Index top, Index left) __attribute__((always_inline)) {
            for (Index k = 0; k < count; ++k) {
                const Real* const u = halves + (k * dim + top) * pitch;
                multiply(totals, {u, pitch, 1}, {u + half, pitch, 1}, panels + 2 * left * dim, dim);
                Real* target = gradients + k * size + 2 * (left * dim + top * W);
#pragma GCC unroll 8
                for (Complex& total : totals) add_to(target, total.re), add_to(target + W, total.im), target += 2 * W;
            }
        });
    }

  private:
    static constexpr int HEIGHT = QLAYERS_REGISTERS / 4;
    static Index pitch_of(Index dim) { return 2 * padded(dim) + W; }  // so that a column spreads over the cache's sets

    // Rows of (a − ib) times a panel.
    template <int Height>
    static INLINE void multiply(Complex (&totals)[Height], Scalars a, Scalars b, const Real* panel, Index terms) {
#pragma GCC unroll 8
        for (Complex& total : totals) total = Complex{};
        for (Index j = 0; j < terms; ++j, panel += 2 * W) {
            const Vec re = load(panel), im = load(panel + W);
#pragma GCC unroll 8
            for (int i = 0; i < Height; ++i) {
                const Real x = a(i, j), y = b(i, j);
                totals[i].re += x * re, totals[i].im += x * im;
                totals[i].re += y * im, totals[i].im -= y * re;
            }
        }
    }

    template <int Height, class Body>
    INLINE void for_rows(Index top, Index end, const Body& body) const {
        for (; top + Height <= end; top += Height) {
            for (Index left = 0; left < dim_; left += W) {
                Complex totals[Height];
                body(totals, top, left);
            }
        }
        if constexpr (Height > 1) for_rows<Height / 2>(top, end, body);
    }

    // Runs body(registers for some rows, first row, first column) over a matrix.
    template <class Body>
    void for_each_tile(const Body& body) const {
        const auto rows = [&](Index top, Index end)
                              __attribute__((noinline)) { for_rows<HEIGHT>(top, end, Body(body)); };
        if (threads_ == 1) return rows(0, dim_);
        parallel(threads_, ceil_div(dim_, HEIGHT),
                 [&](Index band, int) { rows(band * HEIGHT, std::min(dim_, (band + 1) * HEIGHT)); });
    }

    Index dim_, count_;
    int threads_;
    Real *state_panels_, *halves_;
};

// The gradient of some operators, in panels. Two levels keep its long sum accurate, and each is cleared on first use.
class LongSum {
  public:
    static Index levels(Index terms) { return (terms > 0) + (terms > RUN); }

    LongSum(Real* memory, Index floats) : memory_(memory), floats_(floats) {}

    Real* for_next_term() {
        if (terms_ == RUN) fill_zero(memory_ + floats_, floats_);
        if (terms_ % RUN == 0) {
            for (Index i = 0; terms_ && i < floats_; i += W) add_to(memory_ + floats_ + i, load(memory_ + i));
            fill_zero(memory_, floats_);
        }
        return ++terms_, memory_;
    }
    INLINE Vec at(Index i) const {
        return !terms_ ? Vec{} : terms_ > RUN ? load(memory_ + i) + load(memory_ + floats_ + i) : load(memory_ + i);
    }

  private:
    static constexpr Index RUN = 256;
    Real* memory_;
    Index floats_, terms_ = 0;
};

// What both scans have: the operators of the symbols that occur, and sequences that are dealt out among the threads.
struct Scan : Pass {
    const Index tokens = call.size("tokens"), dim = call.size("dim"), count = call.size("branches");
    const Index area = dim * dim, floats = count * Stepper::panel_floats(dim), symbols;
    const Real* const start = call.operand<Real>("start");
    const bool* const mask = call.operand<bool>("mask");
    const Index* const outcomes;  // null if there is one symbol
    float* const kraus_gradient = call.gradient("kraus");

    Scan(const Call& call, Index symbols, const Index* outcomes)
        : Pass(call), symbols(symbols), outcomes(outcomes), slots_(symbols, outcomes ? -1 : 0) {
        if (!outcomes) used_.push_back(0);
        for (Index token = 0; outcomes && token < batch * tokens; ++token) {
            if (!counts(token)) continue;
            const Index symbol = outcomes[token];
            if (symbol < 0 || symbol >= symbols) throw IdOutOfRange{symbol, symbols};
            if (slots_[symbol] < 0) slots_[symbol] = used_.size(), used_.push_back(symbol);
        }
        const double step_floats = double(floats) * (dim + 16) * sizeof(Real) / 64;
        const bool few = batch < 0.8 * round_up(batch, threads) && step_floats > (1 << 16);
        inner_threads_ = few ? threads_for(threads, step_floats) : 1;
        parts_ = few ? 1 : int(std::clamp<Index>(batch, 1, threads_for(threads, step_floats * batch * tokens)));
        pack_operators();
        if (kraus_gradient) make_sums();
    }

    bool counts(Index token) const { return !mask || mask[token]; }
    const Real* operators(Index token) const { return panels_ + slot(token) * floats; }

    // Runs body(sequence, part, stepper, room for a state and a row). A part's sequences, and so its sums, have a
    // fixed order.
    template <class Body>
    void for_each_sequence(const Body& body) const {
        const Index spare = Stepper::spare_floats(dim, count);
        const Index stride = round_up(spare + padded(area) + padded(dim), 32);
        const Scratch<Real> scratch(parts_ * stride);
        parallel(parts_, parts_, [&](Index part, int) {
            const Stepper stepper(dim, count, inner_threads_, scratch + part * stride);
            for (Index sequence = part; sequence < batch; sequence += parts_)
                body(sequence, part, stepper, scratch + part * stride + spare);
        });
    }

    // Turn the gradient of a step's result into that of the state `before` it.
    void step_back(Index token, Index part, const Stepper& stepper, const Real* before, Real* pull) {
        stepper.step(pull, operators(token), [=](Index at, Vec value, Index valid) { store(pull + at, value, valid); });
        if (kraus_gradient) stepper.add_gradients(before, sums_[slot(token) * parts_ + part].for_next_term());
    }

    void write_kraus_gradient() const {
        if (!kraus_gradient) return;
        parallel_ranges(threads, symbols * count * dim, 2 * dim * parts_, [&](Index begin, Index end, int) {
            for (Index row = begin; row < end; ++row) {
                const Index slot = slots_[row / dim / count], k = row / dim % count;
                for (Index left = 0; left < dim; left += W) {
                    const Index at = k * Stepper::panel_floats(dim) + 2 * (left * dim + row % dim * W);
                    Complex total = {};
                    for (Index part = slot * parts_; slot >= 0 && part < (slot + 1) * parts_; ++part)
                        total = total + Complex{sums_[part].at(at), sums_[part].at(at + W)};
                    store_complex(kraus_gradient + 2 * (row * dim + left), total, dim - left);
                }
            }
        });
    }

    void copy(const Real* source, Real* target) const { copy_bytes(target, source, area * sizeof(Real)); }

  private:
    Index slot(Index token) const { return outcomes ? slots_[outcomes[token]] : 0; }

    // One for each symbol and part, with memory only if they meet. So many symbols on many threads cost no more.
    void make_sums() {
        std::vector<Index> terms(used_.size() * parts_);
        for (Index sequence = 0; sequence < batch; ++sequence)
            for (Index token = sequence * tokens; token < (sequence + 1) * tokens; ++token)
                if (counts(token)) ++terms[slot(token) * parts_ + sequence % parts_];
        Index levels = 0;
        for (const Index number : terms) levels += LongSum::levels(number);
        Real* memory = sum_memory_.reserve(levels * floats);
        for (const Index number : terms) sums_.emplace_back(memory, floats), memory += LongSum::levels(number) * floats;
    }

    void pack_operators() {
        const float* const kraus = call.operand("kraus");
        const Index matrices = used_.size() * count;
        Real* const panels = panels_.reserve(used_.size() * floats);
        parallel_ranges(threads, matrices, 4 * area, [&](Index begin, Index end, int) {
            for (Index index = begin; index < end; ++index) {
                const float* const source = kraus + 2 * (used_[index / count] * count + index % count) * area;
                for (Index left = 0; left < dim; left += W)
                    for (Index top = 0; top < dim; top += W)
                        pack_square(source, top, left,
                                    panels + index * Stepper::panel_floats(dim) + 2 * (left * dim + top * W));
            }
        });
    }

    // Of Kᵀ in the forward pass, and of conj(K) in the backward pass.
    void pack_square(const float* matrix, Index top, Index left, Real* target) const {
        const Index row = call.backward ? top : left, column = call.backward ? left : top;
        Vec re[W], im[W];
        for (Index i = 0; i < W; ++i) {
            const Complex z =
                row + i < dim ? load_complex(matrix + 2 * ((row + i) * dim + column), dim - column) : Complex{};
            re[i] = z.re, im[i] = call.backward ? -z.im : z.im;
        }
        if (!call.backward) transpose(re), transpose(im);
        for (Index i = 0; i < std::min<Index>(W, dim - top); ++i)
            store(target + 2 * i * W, re[i]), store(target + 2 * i * W + W, im[i]);
    }

    std::vector<Index> slots_, used_;  // the place of each symbol among those that occur, and those symbols
    std::vector<LongSum> sums_;
    Scratch<Real> panels_, sum_memory_;
    int parts_, inner_threads_;
};
