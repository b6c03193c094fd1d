// One-qubit gates as unit quaternions, on vectors or on doubles.
#pragma once

// The gate w - i (x X + y Y + z Z).
template <class T>
struct Quaternion {
    T w, x, y, z;
};

// Im <gradient| P |ket> for P = X, Y, Z at one place in the circuit. A rotation about P by a small angle t at that
// place changes the loss by t / 2 times it.
template <class T>
struct Torque {
    T x, y, z;
};

// The gate `second` after `first`.
template <class T>
INLINE Quaternion<T> after(const Quaternion<T>& second, const Quaternion<T>& first) {
    const Quaternion<T>&a = second, &b = first;
    return {a.w * b.w - a.x * b.x - (a.y * b.y + a.z * b.z), a.w * b.x + a.x * b.w + (a.y * b.z - a.z * b.y),
            a.w * b.y + a.y * b.w + (a.z * b.x - a.x * b.z), a.w * b.z + a.z * b.w + (a.x * b.y - a.y * b.x)};
}

// The torque before a gate, from the torque after it.
template <class T>
INLINE Torque<T> before(const Quaternion<T>& q, const Torque<T>& t) {
    T x = t.y * q.z - t.z * q.y, y = t.z * q.x - t.x * q.z, z = t.x * q.y - t.y * q.x;
    x += x, y += y, z += z;
    return {t.x + q.w * x + y * q.z - z * q.y, t.y + q.w * y + z * q.x - x * q.z, t.z + q.w * z + x * q.y - y * q.x};
}

// A rounded gate is not quite of length one, and where gates repeat, that error adds up with one sign. `drift` is how
// much the gates so far have stretched the ket. This takes it out of the next gate, and adds what is left of it.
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
