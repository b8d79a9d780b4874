// Builds the vector loops for AVX-512.
#include "cpu/simd/baseline.h"

#ifdef __x86_64__
#include <immintrin.h>

#define REDUCE_SET avx512
#define REDUCE_VECTOR_BYTES 64
REDUCE_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq")
#include "cpu/simd/entry_points.h"
REDUCE_END_TARGET

constinit const reduce::cpu::Loops reduce::cpu::kAvx512Loops = avx512::all_loops("avx512");
#endif
