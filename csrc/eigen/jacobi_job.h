// The arguments of the spectral solver, on a CPU or a GPU. qlayers/backends/jacobi.py mirrors these types.
#pragma once

#ifndef JACOBI_FUNCTION
#define JACOBI_FUNCTION inline
#endif

namespace jacobi {

#ifdef __CUDACC__
#define JACOBI_UNROLL _Pragma("unroll")
#else
#define JACOBI_UNROLL _Pragma("GCC unroll 4")
#endif

constexpr int kColumns = 4;  // the columns that a product takes at a time
constexpr double kEpsilon = 0x1p-52;

enum Kind : int {
    kEigen,         // eigenvalues [n], in no order, and eigenvectors as columns
    kSpectralSum,   // the rule's function of a Hermitian matrix, and its gradient
    kEntanglement,  // the rule's function of X X^H / |X|^2 for any X [rows, columns], and its gradient
    kNuclearNorm,   // the sum of the singular values of any X, and its gradient
};

enum Rule : int {
    kEntropy,   // -tr A ln A
    kAbsolute,  // tr |A|
    kPower,     // tr A^alpha
    kRenyi,     // ln(tr A^alpha) / (1 - alpha)
};

// A contiguous tensor, or none if `data` is null. Complex numbers are interleaved.
struct Array {
    void* data;
    int is_double;
};

struct Job {
    Kind kind;
    Rule rule;
    int is_complex;  // applies to both `input` and `matrices`
    double alpha;
    long long batch, rows, columns;
    Array input;
    Array weights;  // optional [batch, rows] for kEntanglement: X is then the unit rows times their weights' roots
    Array values;
    Array matrices;       // eigenvectors or gradients, shaped like the input; absent if they are not wanted
    Array weight_slopes;  // the gradient of the weights, filled together with `matrices`

    JACOBI_FUNCTION int side() const { return int(rows < columns ? rows : columns); }
    // The pitch is odd, so that a column's entries do not compete for one cache set or shared memory bank.
    JACOBI_FUNCTION int pitch() const {
        return (kind == kNuclearNorm ? int(rows + columns) : side() < kColumns ? kColumns : side()) | 1;
    }
    // The number of Reals that one team needs. `Workspace` lays them out.
    JACOBI_FUNCTION int workspace() const {
        const int parts = is_complex ? 2 : 1, packed = kind == kNuclearNorm ? 0 : pitch();
        const int weighted = !weights.data ? 0 : rows > columns ? parts * kColumns : pitch() + 2;
        return side() * (packed + parts * (pitch() + 1) + 2 + weighted);
    }
};

}  // namespace jacobi
