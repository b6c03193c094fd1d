// Modified Gram-Schmidt for small matrices, in double precision. A column that nearly cancels is orthogonalised again.
#pragma once

#include "simd/vec.h"

// A column, as its real parts followed by its imaginary parts, each padded with zeros to whole vectors.
struct Column {
    Doubles* data;
    Index vectors;

    double& re(Index row) const { return reinterpret_cast<double*>(data)[row]; }
    double& im(Index row) const { return reinterpret_cast<double*>(data + vectors)[row]; }

    // <this|other>.
    std::pair<double, double> dot(const Column& other) const {
        Doubles re = {}, im = {};
        for (Index v = 0; v < vectors; ++v) {
            re += data[v] * other.data[v] + data[vectors + v] * other.data[vectors + v];
            im += data[v] * other.data[vectors + v] - data[vectors + v] * other.data[v];
        }
        for (int lane = 1; lane < WD; ++lane) re[0] += re[lane], im[0] += im[lane];
        return {re[0], im[0]};
    }
    double norm() const { return std::sqrt(dot(*this).first); }

    void subtract(const Column& other, double re, double im) const {
        for (Index v = 0; v < vectors; ++v) {
            data[v] -= re * other.data[v] - im * other.data[vectors + v];
            data[vectors + v] -= re * other.data[vectors + v] + im * other.data[v];
        }
    }
    void scale(double factor) const {
        for (Index v = 0; v < 2 * vectors; ++v) data[v] *= factor;
    }
};

// Each column is stored with its column of R⁻¹, and the same operations apply to both.
inline void forward(const Call& call) {
    const Index rows = call.size("rows"), dim = call.size("dim");
    const Index tall = ceil_div(rows, WD), wide = ceil_div(dim, WD), pitch = 2 * (tall + wide);
    const float* const matrix = call.operand("matrix");
    float *const result = call.buffer("result"), *const inverse = call.buffer("inverse");
    const Scratch<double> memory(dim * pitch * WD);
    std::fill_n(static_cast<double*>(memory), dim * pitch * WD, 0.0);
    Doubles* const all = reinterpret_cast<Doubles*>(static_cast<double*>(memory));
    const auto column = [&](Index j) { return Column{all + j * pitch, tall}; };
    const auto inverse_column = [&](Index j) { return Column{all + j * pitch + 2 * tall, wide}; };
    const auto remove_earlier = [&](Index j) {
        for (Index k = 0; k < j; ++k) {
            const auto [re, im] = column(k).dot(column(j));
            column(j).subtract(column(k), re, im), inverse_column(j).subtract(inverse_column(k), re, im);
        }
        return column(j).norm();
    };
    for (Index j = 0; j < dim; ++j) {
        for (Index i = 0; i < rows; ++i)
            column(j).re(i) = matrix[2 * (i * dim + j)], column(j).im(i) = matrix[2 * (i * dim + j) + 1];
        inverse_column(j).re(j) = 1;
        const double length = column(j).norm();
        double left = remove_earlier(j);
        if (left <= 1e-9 * length) {  // a dependent column gets a direction from a nudge below float32's rounding
            for (Index i = 0; i < rows; ++i)
                column(j).re(i) += 1e-8 * (length ? length : 1) * std::cos(double(i * dim + j) * double(i * dim + j));
        }
        if (left <= 1e-4 * length) remove_earlier(j), left = remove_earlier(j);
        column(j).scale(1 / left), inverse_column(j).scale(1 / left);
        for (Index i = 0; i < rows; ++i)
            result[2 * (i * dim + j)] = float(column(j).re(i)), result[2 * (i * dim + j) + 1] = float(column(j).im(i));
        for (Index k = 0; inverse && k < dim; ++k) {
            inverse[2 * (j * dim + k)] = float(inverse_column(j).re(k));
            inverse[2 * (j * dim + k) + 1] = -float(inverse_column(j).im(k));
        }
    }
}
