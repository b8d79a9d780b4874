// The launches behind each route of plan.h. Each trusts that the plan chose it.
#pragma once

#include "cuda/backend.h"

namespace reduce::cuda {

void check_lists(Context& context, const Job& job);
// The same job with a mask in place of skip_nonfinite.
Job with_rows_marked(Context& context, Job job);
// The same job as segments.
Job sorted_by_group(Context& context, const Job& job);
void scatter_to_bins(Context& context, const Job& job);
// `ranges` has each column's minimum, then each one's maximum.
OnlyIf scatter_digits(Context& context, const Job& job, const float* ranges);

// Of a ragged job, these two leave out the long groups.
void reduce_by_teams(Context& context, const Job& job);
void reduce_by_plain_teams(Context& context, const Job& job, bool by_quads);
void reduce_by_strips(Context& context, const Job& job);
// A ragged job's long groups overlap its short ones, so `launch_short` is called between taking the
// scratch and the first launch.
void reduce_by_blocks(Context& context, const Job& job, Route route,
                      const std::function<void()>& launch_short);

}  // namespace reduce::cuda
