// A cache-blocked matrix product (GEMM) that reads its operands and writes its result through callbacks.
//
// Operands are computed as they are packed, and the result is consumed while it is in cache. That is how normalisation,
// Kronecker products, projectors and the Born rule are fused into the product. A complex product takes three real ones
// (the 3M method): re·re, im·im and (re + im)·(re + im).
#pragma once

#include "binding/pass.h"
#include "gemm/microkernel.h"

// Writes the elements [first, first + count) of a line (a row or column) into `re`, and into `im` if the product is
// complex. It must write finite values up to the next multiple of W, and may write up to W floats past the count.
using Reader = Callback<void(Index line, Index first, Index count, float* re, float* im)>;

// Receives `count` results of one row, which can be read up to the next multiple of W. The rows of a band arrive in
// order.
using Writer = Callback<void(Index row, Index first, Index count, const float* re, const float* im)>;

struct Factor {
    Reader read;
    bool along_terms;  // whether its lines run along the summed axis
};

enum class Field { real, complex };

// Computes a [rows, terms] by [terms, columns] product. Each task is a band of rows, a strip of columns and a part of
// the terms.
class Gemm {
  public:
    Gemm(Engine engine, Field field, Index rows, Index columns, Index terms)
        : bfloat16_(engine.bfloat16),
          planes_(field == Field::real ? 1 : 3),
          rows_(rows),
          columns_(columns),
          terms_(terms) {
        const double work = planes_ * (double(rows) * columns * (terms + 32) / 32 + double(rows + columns) * terms);
        threads_ = threads_for(engine.threads, work);
        if (rows && columns) cut();
    }

    // The rows are shared out in bands of this height.
    Index band() const { return band_; }

    void run(const Factor& left, const Factor& right, const Writer& write) const {
        if (!rows_ || !columns_) return;
        const Index strips = ceil_div(columns_, strip_), tiles = ceil_div(rows_, band_) * strips;
        const Index parts = std::max<Index>(1, ceil_div(terms_, part_));
        const auto tile_at = [&](Index tile, Index part) {
            const Index row = tile / strips * band_, column = tile % strips * strip_, term = part * part_;
            return Tile{row,  std::min(band_, rows_ - row),  column, std::min(strip_, columns_ - column),
                        term, std::min(part_, terms_ - term)};
        };
        if (parts == 1) {
            return parallel(threads_, tiles, [&](Index tile, int) { compute(tile_at(tile, 0), left, right, write); });
        }
        const Index half = padded(columns_), pitch = planes_ == 1 ? half : 2 * half;
        const Scratch<float> partial(parts * rows_ * pitch);
        parallel(threads_, tiles * parts, [&](Index task, int) {
            float* const mine = partial + task / tiles * rows_ * pitch;
            const auto keep = [&](Index row, Index first, Index count, const float* re, const float* im) {
                std::memcpy(mine + row * pitch + first, re, padded(count) * sizeof(float));
                if (planes_ > 1) std::memcpy(mine + row * pitch + half + first, im, padded(count) * sizeof(float));
            };
            compute(tile_at(task % tiles, task / tiles), left, right, keep);
        });
        parallel(threads_, tiles, [&](Index index, int) {
            const Tile tile = tile_at(index, 0);
            for (Index row = tile.row; row < tile.row + tile.rows; ++row) {
                float* const re = partial + row * pitch + tile.column;
                for (Index part = 1; part < parts; ++part)
                    for (Index plane = 0; plane < pitch; plane += half)
                        for (Index i = plane; i < plane + tile.columns; i += W)
                            add_to(re + i, load(re + part * rows_ * pitch + i));
                write(row, tile.column, tile.columns, re, re + pitch - half);
            }
        });
    }

  private:
    static constexpr Index MAX_BAND = 6 * MC, MAX_STRIP = 512;
    static constexpr Index MAX_PART = 256 * KC;  // longer sums are split, to keep their accuracy
    static constexpr Index LINE = MAX_STRIP + 2 * W;
    static_assert(2 * KC <= MAX_STRIP && MC % W == 0 && MC % MR == 0);

    struct Tile {
        Index row, rows, column, columns, term, terms;
    };

    // Splits the longest side of a task until the tasks divide evenly among the threads.
    void cut() {
        Index bands = ceil_div(rows_, MAX_BAND), strips = ceil_div(columns_, MAX_STRIP);
        Index parts = std::max<Index>(1, ceil_div(terms_, MAX_PART));
        for (;;) {
            band_ = round_up(ceil_div(rows_, bands), MR);
            strip_ = round_up(ceil_div(columns_, strips), NR);
            part_ = round_up(std::max<Index>(1, ceil_div(terms_, parts)), NR);
            const Index tasks =
                ceil_div(rows_, band_) * ceil_div(columns_, strip_) * std::max<Index>(1, ceil_div(terms_, part_));
            const Index longest = std::max({band_, strip_, part_ / 8});
            if (tasks >= 0.94 * round_up(tasks, threads_) || longest <= std::max(MR, NR)) return;
            ++(longest == band_ ? bands : longest == strip_ ? strips : parts);
        }
    }

    Index steps_for(Index terms) const { return bfloat16_ ? (terms + 1) / 2 : terms; }

    // Reads a line as one plane if it is real, and otherwise as the three planes re, im and re + im.
    void read_planes(const Factor& factor, Index line, Index first, Index count, float* target, Index plane) const {
        factor.read(line, first, count, target, target + (planes_ > 1 ? plane : 0));
        if (planes_ == 1) return;
        for (Index i = 0; i < count; i += W) store(target + 2 * plane + i, load(target + i) + load(target + plane + i));
    }

    // Reads the terms of one row or column into planes that lie `plane` floats apart.
    void read_along(const Factor& factor, Index line, Index term, Index terms, float* target, Index plane) const {
        if (!bfloat16_) return read_planes(factor, line, term, terms, target, plane);
        alignas(64) float wide[3 * LINE];
        read_planes(factor, line, term, terms, wide, LINE);
        for (int p = 0; p < planes_; ++p) {
            for (Index i = 0; i < terms; i += 2 * W) {
                const float* const source = wide + p * LINE + i;
                const Vec high = terms - i > W ? load(source + W, terms - i - W) : Vec{};
                store(target + p * plane + i / 2, to_pairs(load(source, terms - i), high));
            }
        }
    }

    // Reads one step of many rows or columns. `end` is the end of the block's terms.
    void read_across(const Factor& factor, Index term, Index end, Index first, Index count, float* target,
                     Index plane) const {
        if (!bfloat16_) return read_planes(factor, term, first, count, target, plane);
        alignas(64) float even[3 * LINE], odd[3 * LINE];
        read_planes(factor, term, first, count, even, LINE);
        if (term + 1 < end) read_planes(factor, term + 1, first, count, odd, LINE);
        for (int p = 0; p < planes_; ++p) {
            for (Index i = 0; i < count; i += W) {
                const Vec a = load(even + p * LINE + i), b = term + 1 < end ? load(odd + p * LINE + i) : Vec{};
                store(target + p * plane + i, to_pairs(shuffle<Zip<0>>(a, b), shuffle<Zip<1>>(a, b)));
            }
        }
    }

    void pack_left(const Factor& left, Index row, Index rows, Index term, Index terms, float* block,
                   Index plane) const {
        const Index steps = steps_for(terms), padding = round_up(rows, HEIGHT_STEP) - rows;
        if (left.along_terms) {
            for (Index i = 0; i < rows; ++i) read_along(left, row + i, term, terms, block + i * ROW_PITCH, plane);
            for (int p = 0; p < planes_; ++p)
                for (Index i = rows; i < rows + padding; ++i) fill_zero(block + p * plane + i * ROW_PITCH, steps);
            return;
        }
        for (Index step = 0; step < steps; ++step)
            read_across(left, term + (step << bfloat16_), term + terms, row, rows, block + step * STEP_PITCH, plane);
    }

    // Packs panels of NR columns, one step after another. Each panel has room for `depth` steps.
    void pack_right(const Factor& right, Index column, Index columns, Index term, Index terms, float* block,
                    Index plane, Index depth) const {
        const Index steps = steps_for(terms);
        const auto panel_of = [&](int p, Index j) { return block + p * plane + j / NR * depth * NR + j % NR; };
        if (!right.along_terms) {
            alignas(64) float line[3 * LINE];
            for (Index step = 0; step < steps; ++step) {
                read_across(right, term + (step << bfloat16_), term + terms, column, columns, line, LINE);
                for (int p = 0; p < planes_; ++p) {
                    float* target = panel_of(p, 0) + step * NR;
                    for (Index j = 0; j < columns; j += NR, target += depth * NR) {
                        store(target, load(line + p * LINE + j));
                        if (columns - j > W) store(target + W, load(line + p * LINE + j + W));
                    }
                }
            }
            return;
        }
        alignas(64) float lines[3 * W * ROW_PITCH];
        for (Index j = 0; j < columns; j += W) {
            const Index count = std::min<Index>(W, columns - j);
            for (Index i = 0; i < count; ++i)
                read_along(right, column + j + i, term, terms, lines + i * ROW_PITCH, W * ROW_PITCH);
            for (int p = 0; p < planes_; ++p) {
                for (Index step = 0; step < steps; step += W) {
                    Vec square[W];
#pragma GCC unroll 16
                    for (int i = 0; i < W; ++i)
                        square[i] = i < count ? load(lines + (p * W + i) * ROW_PITCH + step) : Vec{};
                    transpose(square);
#pragma GCC unroll 16
                    for (int i = 0; i < W; ++i) store(panel_of(p, j) + (step + i) * NR, square[i]);
                }
            }
        }
    }

    void compute(const Tile& tile, const Factor& left, const Factor& right, const Writer& write) const {
        const Index blocks = std::max<Index>(1, ceil_div(steps_for(tile.terms), KC));
        const Index depth = padded(ceil_div(steps_for(tile.terms), blocks)), block_terms = depth << bfloat16_;
        const Index pitch = round_up(tile.columns, 32) + 16;
        const Index left_plane = (left.along_terms ? MC * ROW_PITCH : depth * STEP_PITCH) + 16;
        // Each panel has one extra step, or all panels would start in the same cache set.
        const Index right_plane = round_up(tile.columns, NR) * (depth + 1);
        const Index result_plane = round_up(blocks > 1 ? tile.rows : std::min(MC, tile.rows), MR) * pitch;
        // This is at most 6 MB a thread. It is kept between calls, since page faults would cost more than a small
        // product.
        static thread_local Scratch<float> memory;
        float* const left_block = memory.reserve(planes_ * (left_plane + right_plane + result_plane));
        float* const right_block = left_block + planes_ * left_plane;
        float* const results = right_block + planes_ * right_plane;

        for (Index done = 0; done == 0 || done < tile.terms; done += std::max<Index>(1, block_terms)) {
            const Index terms = std::min(block_terms, tile.terms - done), steps = steps_for(terms);
            pack_right(right, tile.column, tile.columns, tile.term + done, terms, right_block, right_plane, depth + 1);
            for (Index top = 0; top < tile.rows; top += MC) {
                const Index rows = std::min(MC, tile.rows - top);
                float* const result = results + (blocks > 1 ? top * pitch : 0);
                pack_left(left, tile.row + top, rows, tile.term + done, terms, left_block, left_plane);
                for (int p = 0; p < planes_; ++p) {
                    for (Index j = 0; j < tile.columns; j += NR) {
                        for (Index i = 0; i < rows; i += MR) {
                            pick_microkernel(rows - i, tile.columns - j, left.along_terms, bfloat16_)(
                                steps, left_block + p * left_plane + i * (left.along_terms ? ROW_PITCH : 1),
                                right_block + p * right_plane + j * (depth + 1),
                                result + p * result_plane + i * pitch + j, pitch, done > 0);
                        }
                    }
                }
                if (done + terms < tile.terms) continue;
                for (Index i = 0; i < rows; ++i) {
                    float *const re = result + i * pitch, *const im = re + (planes_ > 1 ? result_plane : 0);
                    for (Index j = 0; planes_ > 1 && j < tile.columns; j += W) {
                        const Vec reals = load(re + j), imaginaries = load(im + j);
                        store(re + j, reals - imaginaries);
                        store(im + j, load(im + result_plane + j) - reals - imaginaries);
                    }
                    write(tile.row + top + i, tile.column, tile.columns, re, im);
                }
            }
        }
    }

    bool bfloat16_;
    int planes_, threads_;
    Index rows_, columns_, terms_;
    Index band_ = 1, strip_ = 1, part_ = 1;
};

template <class Read>
Factor along_terms(const Read& read) {
    return {read, true};
}

template <class Read>
Factor across_terms(const Read& read) {
    return {read, false};
}

// Readers and writers for matrices that are stored in memory.

constexpr Index LINES_AHEAD = 4;  // the hardware prefetcher misses short pieces of long rows

struct RealRows {
    const float* data;
    Index pitch;
    float scale = 1;
    void operator()(Index line, Index first, Index count, float* re, float*) const {
        const float* const source = data + line * pitch + first;
        if (count < pitch) prefetch(source + LINES_AHEAD * pitch, count);
        const float factor = scale;
        for (Index i = 0; i < count; i += W) store(re + i, load(source + i, count - i) * factor);
    }
};

struct ComplexRows {
    const float* data;
    Index length;
    float re_scale, im_scale;
    void operator()(Index line, Index first, Index count, float* re, float* im) const {
        const float* const source = data + 2 * (line * length + first);
        const float re_factor = re_scale, im_factor = im_scale;
        if (count < length) prefetch(source + 2 * LINES_AHEAD * length, 2 * count);
        for (Index i = 0; i < count; i += W) {
            const Complex value = load_complex(source + 2 * i, count - i);
            store(im + i, value.im * im_factor), store(re + i, value.re * re_factor);  // a real product passes im == re
        }
    }
};

struct IntoRealRows {
    float* data;
    Index pitch;
    void operator()(Index row, Index first, Index count, const float* re, const float*) const {
        float* const target = data + row * pitch + first;
        for (Index i = 0; i < count; i += W) store(target + i, load(re + i), count - i);
    }
};

struct IntoComplexRows {
    float* data;
    Index length;
    void operator()(Index row, Index first, Index count, const float* re, const float* im) const {
        float* const target = data + 2 * (row * length + first);
        for (Index i = 0; i < count; i += W) store_complex(target + 2 * i, {load(re + i), load(im + i)}, count - i);
    }
};

// Splits the elements [first, first + count) of a flattened [*, width] array into runs within one row, and calls
// body(row, column, length of the run, offset from `first`) for each.
template <class Body>
INLINE void for_each_run(Index first, Index count, Index width, const Body& body) {
    if (!count) return;
    for (Index row = first / width, column = first % width, offset = 0; offset < count; ++row, column = 0) {
        const Index run = std::min(width - column, count - offset);
        body(row, column, run, offset);
        offset += run;
    }
}
