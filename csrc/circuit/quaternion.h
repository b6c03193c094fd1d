// One-qubit gates as unit quaternions, and the gradients of their angles. `T` is a scalar or a SIMD vector.
#pragma once

#include "simd/vec.h"

// The gate w - i (x X + y Y + z Z).
template <class T>
struct Quaternion {
    T w, x, y, z;
};

// The gradient with respect to rotations at one place in a circuit: Im <gradient| P |ket> for P = X, Y and Z. Inserting
// a rotation about P by a small angle t there changes the loss by t / 2 times that component.
template <class T>
struct Torque {
    T x, y, z;
};

// The gate that applies `first` and then `second`.
template <class T>
INLINE Quaternion<T> after(const Quaternion<T>& second, const Quaternion<T>& first) {
    const Quaternion<T>&a = second, &b = first;
    return {a.w * b.w - a.x * b.x - (a.y * b.y + a.z * b.z), a.w * b.x + a.x * b.w + (a.y * b.z - a.z * b.y),
            a.w * b.y + a.y * b.w + (a.z * b.x - a.x * b.z), a.w * b.z + a.z * b.w + (a.x * b.y - a.y * b.x)};
}

// The torque before the gate q, given the torque after it.
template <class T>
INLINE Torque<T> before(const Quaternion<T>& q, const Torque<T>& t) {
    T x = t.y * q.z - t.z * q.y, y = t.z * q.x - t.x * q.z, z = t.x * q.y - t.y * q.x;
    x += x, y += y, z += z;
    return {t.x + q.w * x + y * q.z - z * q.y, t.y + q.w * y + z * q.x - x * q.z, t.z + q.w * z + x * q.y - y * q.x};
}

// A rounded gate is not exactly unitary, and where gates repeat, the errors add up with the same sign. `drift` is the
// relative amount by which the gates so far have stretched the ket. This scales the next gate to cancel it, and updates
// `drift` with the error that remains.
INLINE void take_out_drift(Quaternion<Vec>& q, Vec& drift) {
    Vec coarse = splat(-1), fine = {};
    const auto add_square = [&](Vec& part) __attribute__((always_inline)) {
        part -= part * drift;
        const Vec high = part + 6144 - 6144;  // a multiple of 2^-11, so that the squares and their sum are exact
        coarse += high * high, fine += (part - high) * (part + high);
    };
    add_square(q.w), add_square(q.x), add_square(q.y), add_square(q.z);
    drift += (coarse + fine) * 0.5f;
}
