// Short groups of any job: one team for each output of each group.
#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {
namespace {

template <class Reader, Combine kHow, class Sum, class Helper>
__global__ void __maxnreg__(kTeamRegisters)
    reduce_units(const __grid_constant__ Job job, const __grid_constant__ TeamLayout layout) {
  let_successor_start();
  if (layout.only_if.is_already_done()) return;
  if (job.values.gather.checks_unread) check_unread_gather(job);
  const int lanes = 1 << layout.lanes_log2;
  const GroupWork work(layout, job, layout.unit_of_thread(thread_in_grid()));
  Team<Reader, kHow, Sum> team;
  team.reduce(Reader(job, work.unit), work.rows, lanes);
  bool undone = work.stores && !(work.fits && team.try_store(job, work.unit));
  if constexpr (kHow == Combine::kExactSum && std::is_same_v<Sum, Interval<double>>) {
    const bool is_undecided = undone && work.fits;
    if (job.wants_float64() && any_in_warp_or_team(lanes, is_undecided)) {
      using T = typename Reader::Element;
      undone &= !decided_with_errors<T>(job, work.unit, work.rows, lanes, is_undecided);
    }
  }
  if (__any_sync(kWholeWarp, undone))
    help_teams<Helper, kHow>(job, layout, thread_in_grid(), 1, undone ? 1 : 0);
}

template <class Reader, Combine kHow, class Sum, class Helper = Reader>
void run(Context& context, const Job& job) {
  const auto [layout, shape] = lay_out_teams<Helper, kHow>(context, job);
  launch(context, reduce_units<Reader, kHow, Sum, Helper>, shape, job, layout);
}

template <int kSums>
void run_weighted(Context& context, const Job& job) {
  with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    run<WeightedReader<T, 1, kSums>, Combine::kExactSum, CompensatedSum<float>,
        TermReader<ValueTerm, kSums>>(context, job);
  });
}

}  // namespace

void reduce_by_teams(Context& context, const Job& job) {
  if (has_narrow_products(job) && !job.wants_float64())
    return job.divides_by_weight() ? run_weighted<2>(context, job) : run_weighted<1>(context, job);
  with_reader<1>(job, [&](auto reader, auto how) {
    using Reader = typename decltype(reader)::type;
    constexpr Combine kHow = decltype(how)::value;
    with_sum_type<typename Reader::Term, kHow>(
        context, job, [&](auto sum) { run<Reader, kHow, decltype(sum)>(context, job); });
  });
}

}  // namespace reduce::cuda
