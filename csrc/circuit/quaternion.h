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
