// What Python asks of the Jacobi solver, on a CPU or a GPU.
#pragma once

#ifndef JACOBI_FUNCTION
#define JACOBI_FUNCTION inline
#endif

namespace jacobi {

constexpr int kMaxSide = 32;

// In the order of KINDS in qlayers/backends/jacobi.py.
enum Kind {
    kEigen,         // eigenvalues [n], in no order, and eigenvectors as columns
    kEntropy,       // -tr A ln A and its gradient
    kTraceNorm,     // tr |A| and its gradient
    kEntanglement,  // the entropy of X X^H / |X|^2 for any X [rows, columns], and its gradient
};

struct Job {
    int kind;
    bool is_double;  // complex128 rather than complex64; the outputs have the input's precision
    long long batch, rows, columns;
    const void* input;
    void* values;
    void* matrices;  // eigenvectors or gradients, shaped like the input; null if they are not wanted

    JACOBI_FUNCTION int side() const { return int(rows < columns ? rows : columns); }
    // Odd, so that a column's entries do not compete for one cache set or bank.
    JACOBI_FUNCTION int pitch() const { return side() | 1; }
    // The number of Reals that one team works in.
    JACOBI_FUNCTION int workspace() const { return 3 * side() * (pitch() + 1); }
};

}  // namespace jacobi
