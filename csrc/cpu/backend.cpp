// The CPU's part of core.h.
#include "cpu/backend.h"

#include "core.h"

namespace reduce::cpu {

const Loops& widest_loops([[maybe_unused]] std::string_view limit) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (avx2 && avx512 && limit == "AVX512") return kAvx512Loops;
  if (avx2 && limit.starts_with("AVX")) return kAvx2Loops;
#endif
  return kPortableLoops;
}

const char* name_of(const Loops& loops) { return loops.name; }

void run_task(BackendTask task, int64_t threads, Threads::Launch launch, const Loops& loops) {
  CpuBackend backend(threads, launch, loops);
  task(backend);
}

}  // namespace reduce::cpu
