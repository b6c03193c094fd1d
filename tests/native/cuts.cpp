// Plans matrix products with NEON's tile, which alone is higher than it is wide, on any CPU.
#include <cstdio>

#define QLAYERS_WIDTH 4
#define QLAYERS_REGISTERS 32
#include "gemm/blocked.h"

int main() {
    int planned = 0;
    for (const int threads : {4, 8, 16, 32, 64})
        for (Index rows = 16; rows <= 2048; rows += 16)
            for (const Index columns : {2, 8, 16})
                for (const Index terms : {24, 64, 96, 300, 768})
                    planned += Gemm({threads, false}, Field::complex, rows, columns, terms).band() % MR == 0;
    std::printf("%d", planned);
}
