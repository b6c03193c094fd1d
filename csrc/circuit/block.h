// Moves a block of a ket's amplitudes between memory and the vectors that a circuit's steps work on.
#pragma once

#include "circuit/schedule.h"
#include "simd/batch_lanes.h"

// Between stages a ket is `split`: each W amplitudes are one vector of real parts and then one of imaginary parts.
enum class KetLayout { interleaved, split };

// the prefetch distance, in vectors
constexpr std::uint32_t VECTORS_AHEAD = 16;

// Loads the first `count` vectors of one sample's block.
inline void load_block(const float* ket, KetLayout layout, const Places& places, Index block, std::uint32_t count,
                       Complex* vectors) {
    std::uint32_t place = places.of_block(block);
    if (places.whole) {
        // The vectors lie far apart, in an order that the hardware prefetcher cannot predict.
        std::uint32_t ahead = place, next = 0;
        for (std::uint32_t i = 0; i < count; place ^= places.vectors.move(++i)) {
            for (; next < count && next < i + VECTORS_AHEAD; ahead ^= places.vectors.move(++next))
                for (int line = 0; line < 2 * W; line += 16) __builtin_prefetch(ket + 2 * Index(ahead & -W) + line);
            const float* const source = ket + 2 * Index(place & -W);
            const Complex found =
                layout == KetLayout::split ? Complex{load(source), load(source + W)} : load_complex(source, W);
            put(vectors + i, permute(found, lane_numbers() ^ int(place % W)));
        }
        return;
    }
    float* const pairs = reinterpret_cast<float*>(vectors);
    for (std::uint32_t i = 0; i < count; place ^= places.vectors.move(++i))
        for (int lane = 0; lane < W; ++lane)
            std::memcpy(pairs + 2 * (i * W + lane), ket + 2 * Index(place ^ places.lanes[lane]), 2 * sizeof(float));
    // This is a separate pass, so that no load stalls on the small stores that it reads.
    for (std::uint32_t i = 0; i < count; ++i) put(vectors + i, load_complex(pairs + 2 * i * W, W));
}

inline void store_block(const Complex* vectors, std::uint32_t count, const Places& places, Index block,
                        KetLayout layout, float* ket) {
    std::uint32_t place = places.of_block(block);
    if (places.whole) {
        for (std::uint32_t i = 0; i < count; place ^= places.vectors.move(++i)) {
            float* const target = ket + 2 * Index(place & -W);
            const Complex ordered = permute(get(vectors + i), lane_numbers() ^ int(place % W));
            if (layout == KetLayout::split) store(target, ordered.re), store(target + W, ordered.im);
            else store_complex(target, ordered, W);
        }
        return;
    }
    for (std::uint32_t i = 0; i < count; place ^= places.vectors.move(++i)) {
        float pairs[2 * W];
        store_complex(pairs, get(vectors + i), W);
        for (int lane = 0; lane < W; ++lane)
            std::memcpy(ket + 2 * Index(place ^ places.lanes[lane]), pairs + 2 * lane, 2 * sizeof(float));
    }
}

// Loads the whole kets of up to W samples, one in each lane. `scratch` has room for them and for W more vectors.
inline void load_samples(const float* kets, Index samples, const Places& places, Vec* scratch, Complex* vectors) {
    into_lanes(kets, samples, 2 * places.vectors.count, scratch);
    for (std::uint32_t i = 0, place = 0; i < places.vectors.count; place ^= places.vectors.move(++i))
        put(vectors + i, {scratch[2 * place], scratch[2 * place + 1]});
}

inline void store_samples(const Complex* vectors, const Places& places, Vec* scratch, Index samples, float* kets) {
    for (std::uint32_t i = 0, place = 0; i < places.vectors.count; place ^= places.vectors.move(++i))
        scratch[2 * place] = vectors[i].re, scratch[2 * place + 1] = vectors[i].im;
    out_of_lanes(scratch, samples, 2 * places.vectors.count, kets);
}
