// Reduces a few columns by an index in group tables, without sorting the rows.
#pragma once

#include "cpu/group_subset.h"
#include "cpu/simd/table.h"

namespace reduce::cpu {

// Whether group tables can take a job on an index, and are quicker than sorting its rows.
bool fits_group_tables(const Job& job);

// Stores the results of such a job, but not its ties or arg-extremes. Returns the groups that the
// rounding test left undecided, which the caller must reduce again.
GroupSubset reduce_in_group_tables(const Threads& threads, const Loops& loops, const Job& job);

}  // namespace reduce::cpu
