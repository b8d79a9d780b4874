// Reduces only some groups of an index, as a smaller job in which those groups are renumbered.
#pragma once

#include <vector>

#include "cpu/threads.h"
#include "job/job.h"

namespace reduce::cpu {

// A set of groups, with a bit for each group of the job.
class GroupSubset {
 public:
  explicit GroupSubset(int64_t groups) : words_(ceil_div(groups, kWordBits)) {}

  // The groups that have a row.
  static GroupSubset occupied(const Groups& index);

  void insert(uint64_t group) { words_[group / kWordBits] |= uint64_t{1} << group % kWordBits; }

  bool is_empty() const {
    return std::ranges::all_of(words_, [](uint64_t word) { return word == 0; });
  }

  // What becomes of the results of the groups that are not in the subset.
  enum class Others : uint8_t { kKept, kEmpty };

  // Calls `reduce` with a job on an index that has only these groups, and then copies that job's
  // results to their places in the results of `job`. The terms of `job` must have no formula.
  void reduce_by(Callback<const Job&> reduce, const Threads& threads, const Job& job,
                 Others others) const;

 private:
  static constexpr int kWordBits = 64;

  std::vector<uint64_t> words_;
};

}  // namespace reduce::cpu
