// Sums a few columns by an index without sorting: each thread adds its rows to a private table of
// all the groups.
#pragma once

#include "cpu/simd/table.h"
#include "cpu/threads.h"

namespace reduce::cpu {

// Returns false if the tables cannot take the job, or if any result stays undecided. The caller
// must then reduce the whole job another way.
bool try_group_tables(const Threads& threads, const Loops& loops, const Job& job);

}  // namespace reduce::cpu
