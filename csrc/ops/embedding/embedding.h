// Kets from the rows of tables: amplitude[id] · exp(i (phase[id] + frequency[id] · position)).
#pragma once

#include "kets/embedding_bwd.h"
#include "kets/polar_rows.h"
#include "pool/segments.h"
#include "simd/half_precision.h"
#include "simd/row_sums.h"

// Computes frequency · position + phase. The product is reduced modulo 2π in double precision, so a late position is as
// accurate as an early one.
inline const float* angles_at(const float* frequency, const float* phase, Index position, Index dim, float* angles) {
    using Wide = double __attribute__((vector_size(8 * W)));
    const double rounder = 6755399441055744.0, step = double(position) * 0.15915494309189535;  // 1.5 * 2^52, 1 / 2π
    for (Index i = 0; i < dim; i += W) {
        const Wide turns = __builtin_convertvector(load(frequency + i, dim - i), Wide) * step;
        const Wide rest = (turns - ((turns + rounder) - rounder)) * 6.283185307179586;
        store(angles + i, __builtin_convertvector(rest, Vec) + load(phase + i, dim - i));
    }
    return angles;
}

// Tokens whose phases advance with their positions, if there are both frequencies and positions.
struct PositionalRows : TableRows {
    const Rows frequency = {const_cast<void*>(call.operand<void>("frequency")), dtype, dim};
    const Index* const positions = call.operand<Index>("positions");

    explicit PositionalRows(const Call& call) : TableRows(call, 1) {}

    bool advance() const { return frequency.data && positions; }
};

inline void forward(const Call& call) {
    const PositionalRows all(call);
    const Index dim = all.dim, pitch = padded(dim);
    float* const kets = call.buffer("result");
    if (!all.advance()) return store_kets(all, kets);
    for_each_with_source(
        all, all.batch, 6 * dim, 2 * pitch, [&](Index token, const TokenSource& source, float* scratch) {
            float* const ket = kets + 2 * token * dim;
            if (!all.is_live(token)) return fill_zero(ket, 2 * dim);
            source.prefetch_token(token + 1);
            Token wave = source.read(all.ids[token]);
            const float* const frequency = all.frequency.read(all.ids[token], scratch);
            wave.phase = angles_at(frequency, wave.phase, all.positions[token], dim, scratch + pitch);
            wave.for_each_vector(1, [=](Index i, Complex value) { store_complex(ket + 2 * i, value, dim - i); });
        });
}

// Each row sums the gradients of its amplitude, phase and frequency over its tokens, in a fixed order.
inline void backward(const Call& call) {
    const PositionalRows all(call);
    const Segments segments = segments_of(all, nullptr);
    const Index dim = all.dim, pitch = padded(dim), work = 6 * dim * (1 + all.count / std::max<Index>(1, all.rows));
    const float* const upstream = call.upstream("result");
    const Rows gradients[] = {{all.amplitude_gradient, all.dtype, dim},
                              {all.phase_gradient, all.dtype, dim},
                              {call.gradient<void>("frequency"), all.dtype, dim}};
    if (!all.advance()) {
        gradients[2].clear(0, all.rows);
        return sum_into_tables(all, segments, upstream, nullptr, nullptr, nullptr);
    }
    for_each_with_source(all, all.rows, work, 8 * pitch, [&](Index row, const TokenSource& source, float* scratch) {
        if (segments[row].empty()) {
            for (const Rows& table : gradients) table.clear(row, segments.gap_from(row));
            return;
        }
        const Token wave = source.read(row);
        const float* const frequency = all.frequency.read(row, scratch);
        RowSum sums(scratch + 2 * pitch, 3 * pitch);
        for (const Index token : segments[row]) {
            const float* const angles = angles_at(frequency, wave.phase, all.positions[token], dim, scratch + pitch);
            for (Index i = 0; i < dim; i += W) {
                const Complex grad =
                    load_complex(upstream + 2 * (token * dim + i), dim - i) * conjugate(exp_i(load(angles + i)));
                const Vec across = grad.im * load(wave.amplitude + i, dim - i);
                add_to(sums.group + i, grad.re * wave.damping), add_to(sums.group + pitch + i, across);
                add_to(sums.group + 2 * pitch + i, across * float(all.positions[token]));
            }
            sums.added();
        }
        const float* found = sums.finish();
        for (const Rows& table : gradients) {
            if (table.data && !is_half(all.dtype)) copy_bytes(table.address(row), found, dim * sizeof(float));
            table.commit(row, found), found += pitch;
        }
    });
}
