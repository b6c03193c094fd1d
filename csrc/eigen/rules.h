// Sums of a function over a spectrum, and their derivatives, as qlayers/ops/spectral/rules.py defines them.
#pragma once

#include "eigen/workspace.h"

template <class Real>
struct SpectralSum {
    Real value;
    Real floor;       // an eigenvalue up to this, in the units of the diagonal, counts as zero
    Real null_slope;  // the derivative at such an eigenvalue
    Real mean_slope;  // the sum of the derivatives times their eigenvalues
};

// Evaluates the job's rule on the eigenvalues, which are `unit` times the diagonal. It leaves the derivative with
// respect to each in `reals`.
template <class Team, bool kComplex, class Real>
JACOBI_FUNCTION SpectralSum<Real> apply_rule(const Workspace<Team, kComplex>& space, Real unit) {
    using namespace jacobi;
    const Team& team = space.team;
    const Real zero = space.all(0), one = space.all(1);
    const bool positive = space.job.kind == kEntanglement && space.job.rule == kAbsolute;  // then tr |A| is tr A
    const Rule rule = positive ? kPower : space.job.rule;
    const double alpha = positive ? 1 : space.job.alpha;
    Real top = zero, floor = zero;
    for (int i = 0; i < space.n; ++i) {
        top = larger(top, space.matrix.diagonal(i)), floor = larger(floor, magnitude(space.matrix.diagonal(i)));
    }
    floor *= 4 * space.n * kEpsilon;
    Real null_slope = zero;
    const Real log_unit = rule == kEntropy ? Team::log(unit) : zero;
    if (rule == kEntropy && space.job.matrices.data)
        null_slope = floor > 0.0 ? -1.0 - Team::log(floor) - log_unit : zero;
    if (rule == kPower && alpha == 1) null_slope = floor > 0.0 ? one : zero;
    for (int i = team.rank; i < space.n; i += team.size) {
        const Real x = space.matrix.diagonal(i);
        Real slope, term;
        if (rule == kAbsolute) {
            slope = x > floor ? one : x < -floor ? -one : zero, term = slope * x;
        } else if (rule == kEntropy) {
            const Real logarithm = Team::log(x > floor ? x : one) + log_unit;
            slope = x > floor ? -1.0 - logarithm : null_slope, term = x > floor ? -x * logarithm : zero;
        } else {  // powers are relative to the largest eigenvalue, so that their sum cannot underflow
            term = x > floor ? Team::pow(x > floor ? x / top : one, alpha) : zero;
            slope = x > floor ? alpha * term / x : zero;
        }
        space.reals[i] = slope, space.column[i].re = term;
    }
    team.sync();
    Real total = zero, trace = zero;
    for (int i = 0; i < space.n; ++i)
        total += space.column[i].re, trace += space.matrix.diagonal(i) > floor ? space.matrix.diagonal(i) : zero;
    team.sync();
    if (rule == kAbsolute) return {total * unit, floor, zero, total * unit};
    if (rule == kEntropy) return {total * unit, floor, null_slope, (total - trace) * unit};
    const Real largest = total > 0.0 ? top * unit : one;
    const Real outer = rule == kPower ? Team::pow(largest, alpha) : total > 0.0 ? 1.0 / ((1 - alpha) * total) : zero;
    for (int i = team.rank; i < space.n; i += team.size) {
        const Real x = space.matrix.diagonal(i);
        space.reals[i] = x > floor ? space.reals[i] * (outer / unit) : x < -floor ? zero : null_slope;
    }
    team.sync();
    if (rule == kPower) return {total * outer, floor, null_slope, alpha * total * outer};
    const Real value = (Team::log(total > 0.0 ? total : one) + alpha * Team::log(largest)) / (1 - alpha);
    return {value, floor, zero, alpha * total * outer};
}
