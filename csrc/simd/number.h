// A real or a complex number, so that one kernel serves both. `Real` is a scalar or a SIMD vector.
//
// Nothing here needs the standard library, so CUDA device code can use it too.
#pragma once

#ifndef INLINE
#define INLINE inline __attribute__((always_inline))
#endif

template <class Real, bool kComplex>
struct Number;

template <class Real>
struct Number<Real, false> {
    Real re;

    friend INLINE Number operator+(Number x, Number y) { return {x.re + y.re}; }
    friend INLINE Number operator-(Number x, Number y) { return {x.re - y.re}; }
    friend INLINE Number operator-(Number x) { return {-x.re}; }
    friend INLINE Number operator*(Number x, Number y) { return {x.re * y.re}; }
    friend INLINE Number operator*(Number x, Real y) { return {x.re * y}; }
    friend INLINE Number conjugate(Number x) { return x; }
    friend INLINE Real real_dot(Number x, Number y) { return x.re * y.re; }
    friend INLINE Real squared_modulus(Number x) { return x.re * x.re; }
    friend INLINE void add_product(Number& total, Number x, Number y) { total.re += x.re * y.re; }
    friend INLINE void add_conjugate_product(Number& total, Number x, Number y) { total.re += x.re * y.re; }
    template <class Flags>
    friend INLINE Number where(Flags flags, Number yes, Number no) {
        return {flags ? yes.re : no.re};
    }
};

template <class Real>
struct Number<Real, true> {
    Real re, im;

    friend INLINE Number operator+(Number x, Number y) { return {x.re + y.re, x.im + y.im}; }
    friend INLINE Number operator-(Number x, Number y) { return {x.re - y.re, x.im - y.im}; }
    friend INLINE Number operator-(Number x) { return {-x.re, -x.im}; }
    friend INLINE Number operator*(Number x, Number y) {
        return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
    }
    friend INLINE Number operator*(Number x, Real y) { return {x.re * y, x.im * y}; }
    friend INLINE Number conjugate(Number x) { return {x.re, -x.im}; }
    // The real part of x conj(y).
    friend INLINE Real real_dot(Number x, Number y) { return x.re * y.re + x.im * y.im; }
    friend INLINE Real squared_modulus(Number x) { return real_dot(x, x); }
    // total += x y, as four fused multiply-adds.
    friend INLINE void add_product(Number& total, Number x, Number y) {
        total.re += x.re * y.re, total.im += x.re * y.im, total.re -= x.im * y.im, total.im += x.im * y.re;
    }
    // total += x conj(y).
    friend INLINE void add_conjugate_product(Number& total, Number x, Number y) { add_product(total, x, conjugate(y)); }
    template <class Flags>
    friend INLINE Number where(Flags flags, Number yes, Number no) {
        return {flags ? yes.re : no.re, flags ? yes.im : no.im};
    }
};
