// Operators that only the tests use. They run an arbitrary job, plan a job for an arbitrary CUDA
// device, and force or report the routes that calls take. They do not check their arguments, so
// only a build in the checkout includes them. tests/support/jobs.py wraps them.
#include <torch/library.h>

#include "cuda/plan.h"
#include "cuda/test_hooks.h"
#include "ops/call.h"

namespace reduce::ops {
namespace {

using Arrays = c10::Dict<std::string, Tensor>;
using Numbers = c10::Dict<std::string, int64_t>;

// The keys of both dictionaries are the names of the job's fields. The tensors for lists and
// results must be contiguous.
Call call_of(const Arrays& arrays, const Numbers& numbers) {
  const auto data = [&](const char* name) {
    return arrays.contains(name) ? arrays.at(name).mutable_data_ptr() : nullptr;
  };
  const Tensor values = arrays.at("values");
  Call call(values.device());
  call.read_values(values);
  Job& job = call.job;
  job.layout = static_cast<GroupLayout>(numbers.at("layout"));
  job.groups = numbers.at("groups");
  if (arrays.contains("list")) job.list = index_array(arrays.at("list"));
  if (arrays.contains("mask")) job.mask = call.row_array(arrays.at("mask"), values.dim() - 2);
  job.skip_nonfinite = numbers.at("skip_nonfinite") != 0;

  if (arrays.contains("gather")) {
    const Tensor gather = arrays.at("gather");
    job.values.gather = {index_array(gather), std::exchange(job.rows, gather.size(0)), true};
  }
  job.term = static_cast<TermKind>(numbers.at("term"));
  job.center = static_cast<const double*>(data("center"));
  if (arrays.contains("weights"))
    job.weights = {{call.row_array(arrays.at("weights"), values.dim() - 2)}};

  job.set_outputs({.combine = static_cast<Combine>(numbers.at("combine")),
                   .divide_by = static_cast<DivideBy>(numbers.at("divide_by")),
                   .result_dtype = *dtype_of(arrays.at("fill").scalar_type()),
                   .correction = numbers.at("correction"),
                   .result = data("result"),
                   .minimum = data("minimum"),
                   .maximum = data("maximum"),
                   .precise_result = static_cast<double*>(data("precise_result")),
                   .states = static_cast<int64_t*>(data("states"))});
  std::memcpy(&job.fill, data("fill"), size_of(job.result_dtype));
  return call;
}

void run_job(const Arrays& arrays, const Numbers& numbers) {
  Call call = call_of(arrays, numbers);
  call.reduce(call.job);
}

// A path goes to and from Python as the numbers of its route, its loader and its scope.
using Code = std::vector<int64_t>;

cuda::Path path_of(const Code& code) {
  return {static_cast<cuda::Route>(code[0]), static_cast<cuda::LoaderKind>(code[1]),
          static_cast<cuda::Scope>(code[2])};
}

Code code_of(cuda::Path path) {
  return {static_cast<int64_t>(path.route), static_cast<int64_t>(path.loader),
          static_cast<int64_t>(path.scope)};
}

std::vector<Code> plan_job(const Arrays& arrays, const Numbers& numbers, const Numbers& device,
                           const Code& forced) {
  const cuda::DeviceInfo info{
      .runs_hopper_code = device.at("runs_hopper_code") != 0,
      .has_fast_float64 = device.at("has_fast_float64") != 0,
      .multiprocessors = device.at("multiprocessors"),
      .threads_per_sm = device.at("threads_per_sm"),
      .shared_bytes_per_sm = static_cast<size_t>(device.at("shared_bytes_per_sm")),
      .reserved_bytes_per_block = static_cast<size_t>(device.at("reserved_bytes_per_block")),
      .multiprocessors_for_clusters = device.at("multiprocessors_for_clusters"),
      .has_meeting = device.at("has_meeting") != 0};
  const cuda::Plan plan =
      cuda::plan_for(call_of(arrays, numbers).job, info,
                     {path_of(forced), static_cast<cuda::Epilogue>(numbers.at("epilogue"))});
  return {code_of(plan.path), code_of(plan.long_groups)};
}

// Forces a path from now on, and returns the paths that were taken since the last call.
std::vector<Code> swap_paths([[maybe_unused]] const Code& forced) {
  std::vector<Code> taken;
#ifdef REDUCE_WITH_CUDA
  cuda::test_hooks.forced_path = path_of(forced);
  for (int64_t route = 0; auto& loaders : cuda::test_hooks.scopes_taken) {
    for (int64_t loader = 0; auto& scopes : loaders) {
      for (unsigned bits = scopes.exchange(0); bits != 0; bits &= bits - 1)
        taken.push_back({route, loader, std::countr_zero(bits)});
      ++loader;
    }
    ++route;
  }
#endif
  return taken;
}

void force_fast_float64([[maybe_unused]] std::optional<bool> is_fast) {
#ifdef REDUCE_WITH_CUDA
  cuda::test_hooks.forced_fast_float64 = is_fast;
#endif
}

}  // namespace

TORCH_LIBRARY(reduce_tests, library) {
  library.def("run_job", TORCH_FN(run_job));
  library.def("plan_job", TORCH_FN(plan_job));
  library.def("swap_paths", TORCH_FN(swap_paths));
  library.def("force_fast_float64", TORCH_FN(force_fast_float64));
}

}  // namespace reduce::ops
