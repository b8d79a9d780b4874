// Shares a job among threads by rows: short groups whole, long ones in parts.
#pragma once

#include <mutex>
#include <vector>

#include "cpu/rows.h"
#include "cpu/threads.h"

namespace reduce::cpu {

// Spare tasks let a free thread even out what the estimate of cost gets wrong.
inline constexpr int64_t kTasksPerThread = 4;
// Rounding a result costs about as much as reading this many rows.
inline constexpr int64_t kRowsPerResult = 16;

// Runs `add(piece, totals)` on this thread.
struct Alone {
  template <class Total, class Add>
  REDUCE_INLINE int64_t operator()(const Piece& piece, Total* totals, const Add& add) const {
    return add(piece, totals);
  }
};

// Runs `add` on parts of the rows, and merges what the threads found.
struct Together {
  Threads threads;

  template <class Total, class Add>
  int64_t operator()(const Piece& piece, Total* totals, const Add& add) const {
    std::mutex merging;
    int64_t kept = 0;
    const int64_t parts = threads.useful_for(piece.rows.size() * piece.sums);
    threads.split(piece.rows.size(), parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
      Piece part = piece;
      part.rows = {piece.rows.begin + begin, piece.rows.begin + end};
      std::vector<Total> own(piece.sums);
      const int64_t own_kept = add(part, own.data());
      const std::lock_guard<std::mutex> lock(merging);
      kept += own_kept;
      for (int sum = 0; sum < piece.sums; ++sum) totals[sum].merge(own[sum]);
    });
    return kept;
  }
};

// What the groups before `group` cost, in rows.
inline int64_t cost_before(const Job& job, int64_t group) {
  const int64_t rows = job.offsets ? job.offsets[group] - job.offsets[0] : group * job.rows;
  return rows + group * kRowsPerResult;
}

inline int64_t first_group_past(const Job& job, int64_t cost) {
  int64_t low = 0;
  for (int64_t high = job.groups; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (cost_before(job, middle) < cost) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A `Reducer` is built from the job once for each task. Its `run(piece, Alone or Together)`
// stores the results of a piece that holds all rows of its group.
template <class Reducer>
void schedule(const Job& job, const Threads& pool, InstructionSet set) {
  const int64_t sums = job.sums();
  const int64_t tiles = ceil_div(sums, kMaxLanes);
  const auto piece_of = [&](int64_t group, int64_t tile) {
    const int64_t first = tile * kMaxLanes;
    return Piece{group, job.rows_of(group), first,
                 static_cast<int>(smaller<int64_t>(kMaxLanes, sums - first))};
  };
  const int64_t cost = cost_before(job, job.groups);
  const Threads threads{pool.useful_for(cost * sums), pool.launch};
  const int64_t tasks = threads.count == 1 ? 1 : threads.count * kTasksPerThread;
  const int64_t share = ceil_div(cost, tasks);

  std::mutex listing;
  std::vector<int64_t> long_groups;
  threads.run(job.groups == 1 ? 1 : tasks, [&](int64_t task) {
    Reducer reducer(job, set);
    const int64_t end = first_group_past(job, (task + 1) * share);
    for (int64_t group = first_group_past(job, task * share); group < end; ++group) {
      if (job.rows_of(group).size() + kRowsPerResult > 2 * share) {
        const std::lock_guard<std::mutex> lock(listing);
        long_groups.push_back(group);
        continue;
      }
      for (int64_t tile = 0; tile < tiles; ++tile) reducer.run(piece_of(group, tile), Alone{});
    }
  });

  for (const int64_t group : long_groups) {
    if (tiles >= tasks) {
      threads.run(tiles,
                  [&](int64_t tile) { Reducer(job, set).run(piece_of(group, tile), Alone{}); });
      continue;
    }
    Reducer reducer(job, set);
    for (int64_t tile = 0; tile < tiles; ++tile)
      reducer.run(piece_of(group, tile), Together{threads});
  }
}

}  // namespace reduce::cpu
