// Builds the vector loops for AVX2.
#include "cpu/simd/baseline.h"

#ifdef __x86_64__
#include <immintrin.h>

#define REDUCE_SET avx2
#define REDUCE_VECTOR_BYTES 32
REDUCE_BEGIN_TARGET("avx2,fma,f16c")
#include "cpu/simd/entry_points.h"
REDUCE_END_TARGET

constinit const reduce::cpu::Loops reduce::cpu::kAvx2Loops = avx2::all_loops("avx2");
#endif
