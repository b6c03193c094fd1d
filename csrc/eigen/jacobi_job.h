// What Python asks of the Jacobi solver, on a CPU or a GPU.
#pragma once

#include <cstring>

#ifndef JACOBI_FUNCTION
#define JACOBI_FUNCTION inline
#endif

namespace jacobi {

#ifdef __CUDACC__
#define JACOBI_UNROLL _Pragma("unroll")
#else
#define JACOBI_UNROLL _Pragma("GCC unroll 4")
#endif

constexpr int kMaxSide = 32;  // on a GPU
constexpr int kColumns = 4;   // that products take at a time

enum Kind {
    kEigen,         // eigenvalues [n], in no order, and eigenvectors as columns
    kEntropy,       // -tr A ln A and its gradient
    kTraceNorm,     // tr |A| and its gradient
    kRootTrace,     // tr sqrt(A) and its gradient
    kEntanglement,  // the entropy of X X^H / |X|^2 for any X [rows, columns], and its gradient
    kNuclearNorm,   // the sum of the singular values of any X, and its gradient
    kUnknown,
};

inline Kind kind_of(const char* operation) {
    const auto is = [&](const char* name) { return !std::strcmp(operation, name); };
    if (is("eigh")) return kEigen;
    if (is("entropy")) return kEntropy;
    if (is("trace_norm")) return kTraceNorm;
    if (is("root_trace")) return kRootTrace;
    if (is("entanglement_entropy")) return kEntanglement;
    return is("nuclear_norm") ? kNuclearNorm : kUnknown;
}

struct Job {
    Kind kind;
    bool is_double;  // complex128 rather than complex64; the outputs have the input's precision
    long long batch, rows, columns;
    const void* input;
    void* values;
    void* matrices;  // eigenvectors or gradients, shaped like the input; null if they are not wanted

    JACOBI_FUNCTION int side() const { return int(rows < columns ? rows : columns); }
    // Odd, so that a column's entries do not compete for one cache set or bank.
    JACOBI_FUNCTION int pitch() const {
        return (kind == kNuclearNorm ? int(rows + columns) : side() < kColumns ? kColumns : side()) | 1;
    }
    // The number of Reals that one team works in.
    JACOBI_FUNCTION int workspace() const { return side() * ((kind == kNuclearNorm ? 2 : 3) * pitch() + 3); }
};

}  // namespace jacobi
