// Builds the vector loops for any processor, with 16-byte vectors.
#include "cpu/simd/baseline.h"

#define REDUCE_SET portable
#define REDUCE_VECTOR_BYTES 16
#include "cpu/simd/entry_points.h"

constinit const reduce::cpu::Loops reduce::cpu::kPortableLoops = portable::all_loops("portable");
