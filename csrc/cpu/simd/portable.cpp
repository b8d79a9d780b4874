// Builds the vector loops for any processor, with 16-byte vectors.

// On x86-64, only processors without AVX2 run these loops. Optimising them less takes a third
// off their time to compile, and makes short groups up to half slower. Before GCC 12, this pragma
// resets the floating-point options, so it repeats them.
#if defined(__x86_64__) && defined(__OPTIMIZE__) && !defined(__clang__)
#pragma GCC optimize("O1", "tree-vectorize", "strict-aliasing", "fp-contract=off", \
                     "no-trapping-math")
#endif

#include "cpu/simd/baseline.h"

#define REDUCE_SET portable
#define REDUCE_VECTOR_BYTES 16
#include "cpu/simd/entry_points.h"

constinit const reduce::cpu::Loops reduce::cpu::kPortableLoops = portable::all_loops("portable");
