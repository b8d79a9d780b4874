// Chooses the backend for a device, and connects the CPU backend to torch's thread pool.
#include "ops/devices.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <pthread.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "ops/operators.h"

namespace reduce::ops {
namespace {

// torch has checked ATEN_CPU_CAPABILITY against the instruction sets that it was built for, but not
// against this CPU. So its answer is only an upper limit.
const cpu::Loops& chosen_loops() {
  static const cpu::Loops& chosen = cpu::widest_loops(at::get_cpu_capability());
  return chosen;
}

// The flag is per thread because OpenMP has a pool for each thread that starts parallel work.
thread_local bool has_used_pool = false;

void launch_workers(int64_t workers, const std::function<void(int64_t)>& work) {
  has_used_pool = true;
  at::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(worker);
  });
}

#ifdef _OPENMP
// A forked child inherits GNU OpenMP's pool without the pool's threads, and would wait for them for
// ever. So the pool is shut down before each fork, and each process starts a new pool when it next
// needs threads.
//
// A process that was forked before this library was loaded may already have inherited a pool with
// no threads, and shutting that pool down would hang. Such a process can only have been running
// single-threaded. So the pool is left alone if OpenMP is limited to one thread and this library
// has not used the pool.
void shut_down_pool() {
  if (has_used_pool || omp_get_max_threads() > 1) omp_pause_resource_all(omp_pause_soft);
}

[[maybe_unused]] const int kShutsDownPoolBeforeFork =
    pthread_atfork(shut_down_pool, nullptr, nullptr);
#endif

}  // namespace

void run_on(c10::Device device, BackendTask task) {
  if (!device.is_cpu()) return run_on_cuda(device, task);
  cpu::run_task(task, at::get_num_threads(), launch_workers, chosen_loops());
}

std::string instruction_set() { return cpu::name_of(chosen_loops()); }

}  // namespace reduce::ops
