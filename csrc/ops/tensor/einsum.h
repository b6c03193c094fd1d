// A product of one or two tensors, summed over some axes. It serves all transposes, broadcasts and dot products.
#pragma once

#include "simd/batch_lanes.h"
#include "tensor/loop_nest.h"
#include "tensor/rows.h"

// Loads `count` entries that lie `step` apart. A step of zero broadcasts one entry. Lanes past the count are zero.
template <bool IsComplex>
INLINE Complex gather(const float* data, Index offset, Index step, Index count) {
    constexpr int PARTS = IsComplex ? 2 : 1;
    data += PARTS * offset;
    if (step == 1) return IsComplex ? load_complex(data, count) : Complex{load(data, count), Vec{}};
    if (step == 0) {
        const Bits inside = Bits(lane_numbers() < int(std::min<Index>(count, W)));
        return {Vec(Bits(splat(data[0])) & inside), IsComplex ? Vec(Bits(splat(data[1])) & inside) : Vec{}};
    }
    Complex found = {};
    const auto take = [&](int lane) {
        found.re[lane] = data[PARTS * lane * step];
        if (IsComplex) found.im[lane] = data[2 * lane * step + 1];
    };
    if (count >= W) {
#pragma GCC unroll 16
        for (int lane = 0; lane < W; ++lane) take(lane);
    } else {
        for (int lane = 0; lane < count; ++lane) take(lane);
    }
    return found;
}

INLINE void scatter(float* data, bool is_complex, Index offset, Index step, Complex value, Index count) {
    data += is_complex ? 2 * offset : offset;
    if (step == 1) return is_complex ? store_complex(data, value, count) : store(data, value.re, count);
    for (Index lane = 0; lane < std::min<Index>(count, W); ++lane) {
        if (is_complex) data[2 * lane * step] = value.re[lane], data[2 * lane * step + 1] = value.im[lane];
        else data[lane * step] = value.re[lane];
    }
}

// A sum in two levels, which keeps the rounding of a long one small.
class TwoLevelSum {
  public:
    INLINE void add(Complex term) {
        part_ = part_ + term;
        if (++terms_ % 256 == 0) total_ = total_ + std::exchange(part_, Complex{});
    }
    INLINE Complex total() const { return total_ + part_; }

  private:
    Complex part_ = {}, total_ = {};
    unsigned terms_ = 0;
};

// For a batch of small items: W of them are worked at once, one in each lane.
template <bool FirstComplex, Second Other>
void multiply_in_lanes(const Call& call, const LoopNest& nest) {
    const float* const operands[2] = {call.operand("first"), call.operand("second")};
    float* const result = call.buffer("result");
    const bool complex_result = call.dtype("result") == Dtype::complex64;
    const float scale = float(call.number("scale"));
    const float first_sign = nest.conjugated[FIRST] ? -1 : 1, second_sign = nest.conjugated[SECOND] ? -1 : 1;
    const Loop batch = nest.inner;
    const Index parts[3] = {1 + FirstComplex, 1 + (Other == Second::complex), 1 + complex_result};
    const Index terms = nest.summed.iterations(), outputs = nest.kept.iterations();
    Index floats[3], starts[4] = {}, term_offsets[MOST_TERMS_IN_LANES][2], filled = 0;
    for (int party = 0; party < 3; ++party) {
        floats[party] = parts[party] * (batch.steps[party] ? batch.steps[party] : nest.entries[party]);
        starts[party + 1] = starts[party] + padded(floats[party]);
    }
    nest.summed.run(0, terms, [&](const Index* at) {
        term_offsets[filled][FIRST] = parts[FIRST] * at[FIRST],
        term_offsets[filled++][SECOND] = parts[SECOND] * at[SECOND];
    });
    const WorkerScratch scratch(call.threads, starts[3] * W);
    const Index work = W * (2 * outputs * terms + starts[3]);
    parallel_ranges(call.threads, ceil_div(batch.size, W), work, [&](Index begin, Index end, int worker) {
        Vec* const lanes = reinterpret_cast<Vec*>(scratch[worker]);
        Vec* const found = lanes + starts[RESULT];
        std::fill(found, lanes + starts[3], Vec{});
        for (int party = 0; party < 2; ++party)  // an operand that the whole batch shares
            for (Index i = 0; !batch.steps[party] && i < floats[party]; ++i)
                lanes[starts[party] + i] = splat(operands[party][i]);
        for (Index item = begin * W; item < std::min(batch.size, end * W); item += W) {
            const Index count = std::min<Index>(W, batch.size - item);
            for (int party = 0; party < 2; ++party)
                if (batch.steps[party])
                    into_lanes(operands[party] + item * floats[party], count, floats[party], lanes + starts[party]);
            nest.kept.run(0, outputs, [&](const Index* at) __attribute__((always_inline)) {
                const Vec* const first = lanes + (FirstComplex ? 2 : 1) * at[FIRST];
                const Vec* const second = lanes + starts[SECOND] + (Other == Second::complex ? 2 : 1) * at[SECOND];
                Complex total = {};
                for (Index term = 0; term < terms; ++term) {
                    const Vec *const x = first + term_offsets[term][FIRST], *const y =
                                                                                second + term_offsets[term][SECOND];
                    total = total + multiply<FirstComplex, Other>({x[0], FirstComplex ? x[1] : Vec{}}, first_sign,
                                                                  {y[0], Other == Second::complex ? y[1] : Vec{}},
                                                                  second_sign);
                }
                if (complex_result)
                    found[2 * at[RESULT]] = total.re * scale, found[2 * at[RESULT] + 1] = total.im * scale;
                else found[at[RESULT]] = total.re * scale;
            });
            out_of_lanes(found, count, floats[RESULT], result + item * floats[RESULT]);
        }
    });
}

// Rearranges axes that are too short for vectors, one entry at a time.
template <bool FirstComplex, bool ComplexResult>
void move_by_table(const Call& call, const LoopNest& nest) {
    const float* const first = call.operand("first");
    float* const result = call.buffer("result");
    const float scale = float(call.number("scale")), im_scale = nest.conjugated[FIRST] ? -scale : scale;
    const Index entries = nest.tabled.iterations(), step = (1 + FirstComplex) * nest.kept.last().steps[FIRST];
    Index places[LARGEST_TABLE], filled = 0;
    nest.tabled.run(0, entries, [&](const Index* at) { places[filled++] = (1 + FirstComplex) * at[FIRST]; });
    const auto move_items = [=, &places](const Index* at, Index count) {
        const float* source = first + (1 + FirstComplex) * at[FIRST];
        float* target = result + (1 + ComplexResult) * at[RESULT];
        for (Index item = 0; item < count; ++item, source += step) {
#pragma GCC unroll 4
            for (Index i = 0; i < entries; ++i) {
                *target++ = source[places[i]] * scale;
                if (ComplexResult) *target++ = FirstComplex ? source[places[i] + 1] * im_scale : 0;
            }
        }
    };
    parallel_ranges(call.threads, nest.kept.iterations(), 4 * entries,
                    [&](Index begin, Index end, int) { nest.kept.run_in_rows(begin, end, move_items); });
}

template <bool FirstComplex, Second Other>
void multiply_and_sum(const Call& call, const LoopNest& nest) {
    if (nest.in_lanes) return multiply_in_lanes<FirstComplex, Other>(call, nest);
    const float *const first = call.operand("first"), *const second = call.operand("second");
    float* const result = call.buffer("result");
    const bool complex_result = call.dtype("result") == Dtype::complex64;
    const float scale = float(call.number("scale"));
    const float first_sign = nest.conjugated[FIRST] ? -1 : 1, second_sign = nest.conjugated[SECOND] ? -1 : 1;
    const Loop inner = nest.inner;
    const Index terms = nest.summed.iterations();
    if (nest.leaves_gaps || nest.empty) fill_zero(result, nest.entries[RESULT] * (complex_result ? 2 : 1));
    if (nest.empty) return;

    const Loop rows = nest.kept.last();
    const bool sums_a_constant = inner.summed() && !(inner.steps[FIRST] && (inner.steps[SECOND] || !second));
    const bool in_rows = LoopNest::is_contiguous(inner) && !sums_a_constant && inner.size <= 4096;
    const bool transposes = !second && complex_result == FirstComplex && rows.steps[FIRST] == 1 &&
                            inner.steps[RESULT] == 1 && inner.steps[FIRST] > 1;
    if (terms == 1 && (in_rows || transposes)) {
        const auto kernel = in_rows        ? multiply_rows<FirstComplex, Other>
                            : FirstComplex ? transpose_rows<double>
                                           : transpose_rows<float>;
        const auto run_rows = [&](const Index* at, Index count) {
            RunOfRows run = {first, second, result, rows, inner, first_sign, second_sign, scale, complex_result};
            run.first += at[FIRST] * (1 + FirstComplex), run.result += at[RESULT] * (1 + complex_result);
            if (second) run.second += at[SECOND] * (1 + (Other == Second::complex));
            run.rows.size = count, kernel(run);
        };
        return parallel_ranges(call.threads, nest.kept.iterations(), 2 * inner.size,
                               [&](Index begin, Index end, int) { nest.kept.run_in_rows(begin, end, run_rows); });
    }

    // The products for one vector of the inner loop.
    const auto product = [=](Index at_first, Index at_second, Index i) __attribute__((always_inline)) {
        const Index count = inner.size - i;
        const Complex x = gather<FirstComplex>(first, at_first + i * inner.steps[FIRST], inner.steps[FIRST], count);
        const Index step = inner.steps[SECOND];
        const Complex y =
            Other == Second::absent ? x : gather<Other == Second::complex>(second, at_second + i * step, step, count);
        return multiply<FirstComplex, Other>(x, first_sign, y, second_sign);
    };

    // A long inner loop that is not summed is split into stretches, which the threads share.
    const Index stretch = inner.summed() ? std::max<Index>(inner.size, 1) : terms > 1 ? 16 * W : 4096;
    const Index stretches = ceil_div(inner.size, stretch), items = nest.kept.iterations() * stretches;
    const auto run_stretch = [&](const Index* at, Index begin, Index end) __attribute__((always_inline)) {
        if (inner.summed()) {
            TwoLevelSum total;
            nest.summed.run(0, terms, [&](const Index* more) __attribute__((always_inline)) {
                for (Index i = 0; i < end; i += W) total.add(product(at[0] + more[0], at[1] + more[1], i));
            });
            const Complex lanes = total.total();
            result[complex_result ? 2 * at[RESULT] : at[RESULT]] = sum(lanes.re) * scale;
            if (complex_result) result[2 * at[RESULT] + 1] = sum(lanes.im) * scale;
            return;
        }
        const auto put = [&](Index i, Complex value) __attribute__((always_inline)) {
            const Index step = inner.steps[RESULT];
            scatter(result, complex_result, at[RESULT] + i * step, step, value * scale, end - i);
        };
        if (terms == 1) {
            for (Index i = begin; i < end; i += W) put(i, product(at[0], at[1], i));
            return;
        }
        Complex parts[16], totals[16];
        const Index vectors = ceil_div(end - begin, W);
        for (Index v = 0; v < vectors; ++v) parts[v] = totals[v] = Complex{};
        for (Index term = 0; term < terms; term += 256) {
            nest.summed.run(term, std::min(terms, term + 256), [&](const Index* more) __attribute__((always_inline)) {
                for (Index v = 0; v < vectors; ++v)
                    parts[v] = parts[v] + product(at[0] + more[0], at[1] + more[1], begin + v * W);
            });
            for (Index v = 0; v < vectors; ++v) totals[v] = totals[v] + std::exchange(parts[v], Complex{});
        }
        for (Index v = 0; v < vectors; ++v) put(begin + v * W, totals[v]);
    };
    parallel_ranges(call.threads, items, 2 * terms * std::min(stretch, inner.size), [&](Index begin, Index end, int) {
        Index item = begin / stretches * stretches;
        nest.kept.run(begin / stretches, ceil_div(end, stretches), [&](const Index* at) __attribute__((always_inline)) {
            for (Index piece = std::max<Index>(0, begin - item); piece < std::min(stretches, end - item); ++piece)
                run_stretch(at, piece * stretch, std::min(inner.size, (piece + 1) * stretch));
            item += stretches;
        });
    });
}

// The path for masks and indices, which are only copied, broadcast, reduced by `any`, or converted to and from floats.
template <class From, class To>
void convert_and_sum(const Call& call, const LoopNest& nest) {
    const From* const first = call.operand<From>("first");
    To* const result = call.buffer<To>("result");
    const Loop inner = nest.inner;
    std::fill_n(result, nest.entries[RESULT], To{});
    if (nest.empty) return;
    nest.kept.run(0, nest.kept.iterations(), [&](const Index* at) {
        nest.summed.run(0, nest.summed.iterations(), [&](const Index* more) {
            for (Index i = 0; i < inner.size; ++i) {
                To& target = result[at[RESULT] + i * inner.steps[RESULT]];
                target = To(target + To(first[at[FIRST] + more[FIRST] + i * inner.steps[FIRST]]));
            }
        });
    });
}

template <bool FirstComplex>
void multiply_and_sum(const Call& call, const LoopNest& nest) {
    if (nest.tabled.count() > 0) {
        const bool complex_result = call.dtype("result") == Dtype::complex64;
        return (complex_result ? move_by_table<FirstComplex, true> : move_by_table<FirstComplex, false>)(call, nest);
    }
    if (!call.operand("second")) return multiply_and_sum<FirstComplex, Second::absent>(call, nest);
    if (call.dtype("second") == Dtype::float32) return multiply_and_sum<FirstComplex, Second::real>(call, nest);
    multiply_and_sum<FirstComplex, Second::complex>(call, nest);
}

inline void forward(const Call& call) {
    const LoopNest nest(call);
    const Dtype from = call.dtype("first"), to = call.dtype("result");
    if (from == Dtype::int64) return convert_and_sum<Index, Index>(call, nest);
    if (from == Dtype::boolean && to == Dtype::boolean) return convert_and_sum<bool, bool>(call, nest);
    if (from == Dtype::boolean) return convert_and_sum<bool, float>(call, nest);
    if (to == Dtype::boolean) return convert_and_sum<float, bool>(call, nest);
    from == Dtype::complex64 ? multiply_and_sum<true>(call, nest) : multiply_and_sum<false>(call, nest);
}
