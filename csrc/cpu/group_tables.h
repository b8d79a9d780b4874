// Sums of a few columns by an index, with no sort: each thread adds its rows to its own table.
#pragma once

#include "cpu/simd/table.h"
#include "cpu/threads.h"

namespace reduce::cpu {

// False if the job is not of that kind, or if a result stays open.
bool try_group_tables(const Threads& threads, const Loops& loops, const Job& job);

}  // namespace reduce::cpu
