#include "ops/devices.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include "cpu/backend.h"
#include "ops/operators.h"

namespace reduce::ops {
namespace {

// torch has already matched ATEN_CPU_CAPABILITY against its own build, but not against this CPU.
cpu::InstructionSet choose_instruction_set() {
  const std::string wanted = at::get_cpu_capability();
  if (wanted == "AVX512" && cpu::is_supported(cpu::InstructionSet::kAvx512))
    return cpu::InstructionSet::kAvx512;
  if (wanted.starts_with("AVX") && cpu::is_supported(cpu::InstructionSet::kAvx2))
    return cpu::InstructionSet::kAvx2;
  return cpu::InstructionSet::kPortable;
}

cpu::InstructionSet chosen_instruction_set() {
  static const cpu::InstructionSet chosen = choose_instruction_set();
  return chosen;
}

void launch_workers(int64_t workers, const std::function<void(int64_t)>& work) {
  at::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(worker);
  });
}

}  // namespace

void run_on(c10::Device device, BackendTask task) {
  if (device.is_cpu()) {
    cpu::CpuBackend backend(at::get_num_threads(), launch_workers, chosen_instruction_set());
    return task(backend);
  }
#ifdef REDUCE_WITH_CUDA
  run_on_cuda(device, task);
#else
  TORCH_CHECK(
      false, "torch_reduce was built without CUDA, but got a tensor on ", device,
      ". `python -m torch_reduce` says why. Install the CUDA toolkit that matches torch, if "
      "that is missing, then install torch_reduce again.");
#endif
}

#ifndef REDUCE_WITH_CUDA
bool is_capturing(c10::Device /*device*/) { return false; }
#endif

std::string instruction_set() {
  if (chosen_instruction_set() == cpu::InstructionSet::kAvx512) return "avx512";
  return chosen_instruction_set() == cpu::InstructionSet::kAvx2 ? "avx2" : "portable";
}

}  // namespace reduce::ops
