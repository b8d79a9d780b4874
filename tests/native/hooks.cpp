// Operators that only the tests use. They run an arbitrary job, plan a job for an arbitrary CUDA
// device, and force or report the routes that calls take. They do not check their arguments, so
// only a build in the checkout includes them. tests/support/jobs.py wraps them.
#include <torch/library.h>

#include "cuda/plan.h"
#include "ops/call.h"

#ifdef REDUCE_WITH_CUDA
#include "cuda/backend.h"
#endif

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

  static_cast<Outputs&>(job) = {.combine = static_cast<Combine>(numbers.at("combine")),
                                .divide_by = static_cast<DivideBy>(numbers.at("divide_by")),
                                .result_dtype = *dtype_of(arrays.at("fill").scalar_type()),
                                .correction = numbers.at("correction"),
                                .result = data("result"),
                                .minimum = data("minimum"),
                                .maximum = data("maximum"),
                                .precise_result = static_cast<double*>(data("precise_result")),
                                .states = static_cast<int64_t*>(data("states"))};
  std::memcpy(&job.fill, data("fill"), size_of(job.result_dtype));
  return call;
}

void run_job(const Arrays& arrays, const Numbers& numbers) {
  Call call = call_of(arrays, numbers);
  call.reduce(call.job);
}

std::vector<int64_t> plan_job(const Arrays& arrays, const Numbers& numbers, const Numbers& device,
                              int64_t forced) {
  const cuda::DeviceInfo info{
      .runs_hopper_code = device.at("runs_hopper_code") != 0,
      .multiprocessors = device.at("multiprocessors"),
      .shared_bytes_per_sm = static_cast<size_t>(device.at("shared_bytes_per_sm")),
      .reserved_bytes_per_block = static_cast<size_t>(device.at("reserved_bytes_per_block")),
      .multiprocessors_for_clusters = device.at("multiprocessors_for_clusters")};
  const cuda::Plan plan =
      cuda::plan_for(call_of(arrays, numbers).job, info, static_cast<cuda::Route>(forced),
                     static_cast<cuda::Epilogue>(numbers.at("epilogue")));
  return {static_cast<int64_t>(plan.route), static_cast<int64_t>(plan.long_route)};
}

// Forces a route from now on, and returns a bit for each route taken since the last call.
int64_t swap_routes([[maybe_unused]] int64_t forced) {
#ifdef REDUCE_WITH_CUDA
  cuda::forced_route = static_cast<cuda::Route>(forced);
  return cuda::routes_taken.exchange(0);
#else
  return 0;
#endif
}

void force_fast_float64([[maybe_unused]] std::optional<bool> is_fast) {
#ifdef REDUCE_WITH_CUDA
  cuda::forced_fast_float64 = is_fast;
#endif
}

}  // namespace

TORCH_LIBRARY(reduce_tests, library) {
  library.def("run_job", TORCH_FN(run_job));
  library.def("plan_job", TORCH_FN(plan_job));
  library.def("swap_routes", TORCH_FN(swap_routes));
  library.def("force_fast_float64", TORCH_FN(force_fast_float64));
}

}  // namespace reduce::ops
