// Applies one step of a circuit to one block of amplitudes, or undoes it. See qlayers/ops/circuit/schedule.py.
#pragma once

#include "circuit/quaternion.h"

constexpr int MAX_QUBITS = 28, MAX_BLOCK_BITS = 16;

enum GateKind { ABOUT_X, ABOUT_Y, ABOUT_Z, GENERAL, SIGN };

INLINE std::uint32_t parity(std::uint32_t bits) { return __builtin_parity(bits); }

// Enumerates the XOR combinations of some basis vectors in counting order, with one XOR for each.
struct Walk {
    std::uint32_t count = 1, moves[MAX_BLOCK_BITS + 1] = {};

    void add(std::uint32_t vector) {
        const int bit = __builtin_ctz(count);
        moves[bit] = vector ^ (bit ? moves[bit - 1] : 0), count *= 2;
    }
    // The XOR that leads from combination `next` - 1 to combination `next`.
    INLINE std::uint32_t move(std::uint32_t next) const { return moves[__builtin_ctz(next)]; }
};

// A one-qubit gate, possibly controlled. The lanes of a vector hold either W samples, or the lowest bits of one
// sample's index.
struct Step {
    GateKind kind;
    int first_piece, end_piece;
    std::uint32_t flip, value, control;  // masks on the index of a vector
    int lane_flip;
    bool controlled;
    float sign[W], enabled[W];  // each lane's part of the value, as 1 or -1, and of the control, as 0 or 1
    Walk walk;                  // visits the position of one vector of each live pair

    // A vector's offset in bytes within its block, with two bits for its part of the control and of the value.
    std::uint32_t position(std::uint32_t index) const { return index * sizeof(Complex) | variant(index); }
    INLINE std::uint32_t variant(std::uint32_t index) const {
        return parity(index & control) << 1 | parity(index & value);
    }
};

// The gate that a step applies to one vector. The qubit's value is folded into the signs of y and z, and a lane whose
// control qubit is zero gets the identity.
struct Variant {
    Quaternion<Vec> gate;
    Vec enabled, signed_enabled;

    INLINE void set(Vec w, Vec x, Vec y, Vec z, Vec on, Vec signed_on) {
        gate.w = w, gate.x = x, gate.y = y, gate.z = z, enabled = on, signed_enabled = signed_on;
    }
};

// The new amplitude, from the old one and its partner with the qubit flipped. With `Other`, the qubit has the opposite
// value.
template <GateKind K, bool Other>
INLINE Complex rotated(const Quaternion<Vec>& q, Complex own, Complex partner) {
    Complex out = {q.w * own.re, q.w * own.im};
    if constexpr (K == ABOUT_X || K == GENERAL) out.re += q.x * partner.im, out.im -= q.x * partner.re;
    if constexpr (K == ABOUT_Y || K == GENERAL) {
        if constexpr (Other) out.re += q.y * partner.re, out.im += q.y * partner.im;
        else out.re -= q.y * partner.re, out.im -= q.y * partner.im;
    }
    if constexpr (K == ABOUT_Z || K == GENERAL) {
        if constexpr (Other) out.re -= q.z * own.im, out.im += q.z * own.re;
        else out.re += q.z * own.im, out.im -= q.z * own.re;
    }
    return out;
}

template <bool Cross>
INLINE Complex crossed(Complex x, Mask partner) {
    if constexpr (Cross) return permute(x, partner);
    else return {x.re, x.im};
}

INLINE Complex* vector_at(Complex* block, Index bytes) {
    return reinterpret_cast<Complex*>(reinterpret_cast<char*>(block) + bytes);
}

// With `Pairs` the partners lie in another vector, and without it in the same one. With `Cross` they lie in other
// lanes.
template <GateKind K, bool Pairs, bool Cross, bool Backward>
__attribute__((noinline)) void apply_gate(const Step& step, const Variant* variants, Index position, Complex* ket,
                                          Complex* gradient, Torque<Vec>* torque) {
    const Mask partner = lane_numbers() ^ step.lane_flip;
    const Index flip = step.flip * sizeof(Complex);
    Vec sum_x = {}, sum_y = {}, sum_z = {};
    for (std::uint32_t next = 1, count = step.walk.count; next <= count; position ^= step.walk.move(next++)) {
        const Variant& variant = variants[position & 3];
        const Index i = position & ~3, j = Pairs ? i ^ flip : i;
        const Complex a = get(vector_at(ket, i)), b = crossed<Cross>(get(vector_at(ket, j)), partner);
        if constexpr (Backward) {
            const Complex u = get(vector_at(gradient, i)), v = crossed<Cross>(get(vector_at(gradient, j)), partner);
            Vec x = u.re * b.im - u.im * b.re, y = u.re * b.re + u.im * b.im, z = u.re * a.im - u.im * a.re;
            if constexpr (Pairs) {
                x = x + v.re * a.im - v.im * a.re, y = y - v.re * a.re - v.im * a.im, z = z - v.re * b.im + v.im * b.re;
            }
            if constexpr (K == ABOUT_X || K == GENERAL) sum_x += variant.enabled * x;
            if constexpr (K == ABOUT_Y || K == GENERAL) sum_y -= variant.signed_enabled * y;
            if constexpr (K == ABOUT_Z || K == GENERAL) sum_z += variant.signed_enabled * z;
            const Complex new_u = rotated<K, false>(variant.gate, u, v), new_v = rotated<K, true>(variant.gate, v, u);
            put(vector_at(gradient, i), new_u);
            if constexpr (Pairs) put(vector_at(gradient, j), crossed<Cross>(new_v, partner));
        }
        const Complex new_a = rotated<K, false>(variant.gate, a, b), new_b = rotated<K, true>(variant.gate, b, a);
        put(vector_at(ket, i), new_a);
        if constexpr (Pairs) put(vector_at(ket, j), crossed<Cross>(new_b, partner));
    }
    if constexpr (Backward) torque->x = sum_x, torque->y = sum_y, torque->z = sum_z;
}

template <GateKind K, bool Backward>
INLINE auto loop_of(const Step& step) {
    if (!step.flip) return apply_gate<K, false, true, Backward>;
    return step.lane_flip ? apply_gate<K, true, true, Backward> : apply_gate<K, true, false, Backward>;
}

// Applies a gate to the block whose first vector has the index `base`. With `Backward`, it undoes the gate on the ket
// and on its gradient, and stores the torque after the gate.
template <bool Backward>
INLINE void run_step(const Step& step, const Quaternion<Vec>& gate, std::uint32_t base, Complex* ket,
                     Complex* gradient = nullptr, Torque<Vec>* torque = nullptr) {
    const Vec one = splat(1), sign = load(step.sign), turned = Backward ? -sign : sign;
    const Vec x = Backward ? -gate.x : gate.x, y = gate.y * turned, z = gate.z * turned;
    Variant variants[4];
    if (!step.controlled) {
        variants[0].set(gate.w, x, y, z, one, sign), variants[1].set(gate.w, x, -y, -z, one, -sign);
    } else {
        for (int index = 0; index < 4; ++index) {
            const Vec on = index & 2 ? one - load(step.enabled) : load(step.enabled), signed_on = index & 1 ? -on : on;
            const Vec w = step.kind == SIGN ? signed_on * sign : on * gate.w;
            variants[index].set(w + (one - on), on * x, signed_on * y, signed_on * z, on, signed_on * sign);
        }
    }
    auto loop = apply_gate<SIGN, false, false, Backward>;
    switch (step.kind) {
        case ABOUT_X: loop = loop_of<ABOUT_X, Backward>(step); break;
        case ABOUT_Y: loop = loop_of<ABOUT_Y, Backward>(step); break;
        case ABOUT_Z: loop = apply_gate<ABOUT_Z, false, false, Backward>; break;
        case GENERAL: loop = loop_of<GENERAL, Backward>(step); break;
        case SIGN: break;
    }
    loop(step, variants, step.variant(base), ket, gradient, torque);
}
