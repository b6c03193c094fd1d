// Moving a block of amplitudes between kets in memory and vectors in the cache.
#pragma once

#include "circuit/program.h"

// Between stages a ket is `split`: each W amplitudes lie as a vector of real parts and one of imaginary parts.
enum class Form { interleaved, split };

// The first `count` vectors of one sample's block.
inline void load_block(const float* ket, Form form, const Places& places, Index block, std::uint32_t count,
                       Complex* vectors) {
    std::uint32_t place = places.of_block(block);
    for (std::uint32_t i = 0; i < count; place ^= places.vectors.move(++i)) {
        const float* const source = ket + 2 * Index(place);
        if (form == Form::split) {
            vectors[i] = {load(source), load(source + W)};
        } else if (places.whole) {
            vectors[i] = load_complex(source, W);
        } else {
            float* const pairs = reinterpret_cast<float*>(vectors + i);
            for (int lane = 0; lane < W; ++lane)
                std::memcpy(pairs + 2 * lane, ket + 2 * Index(place ^ places.lanes[lane]), 2 * sizeof(float));
        }
    }
    // In a pass of its own, so that no load waits for the small stores that it reads.
    if (!places.whole)
        for (std::uint32_t i = 0; i < count; ++i) vectors[i] = load_complex(reinterpret_cast<float*>(vectors + i), W);
}

inline void store_block(const Complex* vectors, std::uint32_t count, const Places& places, Index block, Form form,
                        float* ket) {
    std::uint32_t place = places.of_block(block);
    for (std::uint32_t i = 0; i < count; place ^= places.vectors.move(++i)) {
        float* const target = ket + 2 * Index(place);
        if (form == Form::split) {
            store(target, vectors[i].re), store(target + W, vectors[i].im);
        } else if (places.whole) {
            store_complex(target, vectors[i], W);
        } else {
            float pairs[2 * W];
            store_complex(pairs, vectors[i], W);
            for (int lane = 0; lane < W; ++lane)
                std::memcpy(ket + 2 * Index(place ^ places.lanes[lane]), pairs + 2 * lane, 2 * sizeof(float));
        }
    }
}

// The whole kets of up to W samples, one in each lane. `spare` has room for them and for W more vectors.
inline void load_samples(const float* kets, Index samples, const Places& places, Vec* spare, Complex* vectors) {
    into_lanes(kets, samples, 2 * places.vectors.count, spare);
    for (std::uint32_t i = 0, place = 0; i < places.vectors.count; place ^= places.vectors.move(++i))
        vectors[i] = {spare[2 * place], spare[2 * place + 1]};
}

inline void store_samples(const Complex* vectors, const Places& places, Vec* spare, Index samples, float* kets) {
    for (std::uint32_t i = 0, place = 0; i < places.vectors.count; place ^= places.vectors.move(++i))
        spare[2 * place] = vectors[i].re, spare[2 * place + 1] = vectors[i].im;
    out_of_lanes(spare, samples, 2 * places.vectors.count, kets);
}
