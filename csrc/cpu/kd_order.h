// Orders each cloud's points as a k-d tree does: cut in two along the widest axis, again and again.
#pragma once

#include "cpu/counting_sort.h"
#include "cpu/kd_tree.h"

namespace reduce::cpu {

// Building a tree takes about as long for one point as reading this many elements does.
inline constexpr int64_t kElementsPerTreePoint = 32;

// A sample is enough, since the choice affects only the speed. But a sample of identical points
// says nothing, and then all points are looked at.
template <class Real>
int widest_axis(const Entry<Real>* first, const Entry<Real>* last, int64_t samples = 64) {
  const int64_t step = max<int64_t>((last - first) / samples, 1);
  Real low[kAxes] = {first->at[0], first->at[1], first->at[2]};
  Real high[kAxes] = {first->at[0], first->at[1], first->at[2]};
  for (int64_t i = step; i < last - first; i += step) {
    for (int axis = 0; axis < kAxes; ++axis) {
      low[axis] = min(low[axis], first[i].at[axis]);
      high[axis] = max(high[axis], first[i].at[axis]);
    }
  }
  const Real width[kAxes] = {high[0] - low[0], high[1] - low[1], high[2] - low[2]};
  const auto axis = static_cast<int>(std::max_element(width, width + kAxes) - width);
  return width[axis] == 0 && step > 1 ? widest_axis(first, last, last - first) : axis;
}

// Does what std::nth_element does, along one axis and then by row. A comparison of coordinates goes
// either way at random, so the partition here has no branch on it, which makes it faster.
template <class Real>
void select_along(int axis, Entry<Real>* first, Entry<Real>* nth, Entry<Real>* last) {
  const auto is_lower = [axis](const Entry<Real>& a, const Entry<Real>& b) -> bool {
    return (a.at[axis] < b.at[axis]) | ((a.at[axis] == b.at[axis]) & (a.row < b.row));
  };
  // The limit on the rounds leaves a run of unlucky pivots to std::nth_element.
  for (int round = 0; round < 64 && last - first > 3; ++round) {
    const int64_t quarter = (last - first) / 4;
    Entry<Real>* sample[3] = {first + quarter, first + 2 * quarter, first + 3 * quarter};
    const bool second_is_higher = is_lower(*sample[0], *sample[1]);
    const int median = second_is_higher == is_lower(*sample[1], *sample[2])   ? 1
                       : second_is_higher == is_lower(*sample[0], *sample[2]) ? 2
                                                                              : 0;
    std::swap(*sample[median], last[-1]);
    const Entry<Real> pivot = last[-1];
    Entry<Real>* border = first;
    for (Entry<Real>* entry = first; entry < last - 1; ++entry) {
      const bool goes_left = is_lower(*entry, pivot);
      std::swap(*entry, *border);
      border += goes_left ? 1 : 0;
    }
    std::swap(*border, last[-1]);
    if (nth == border || nth == border + 1) return;
    (nth < border ? last : first) = border;
  }
  std::nth_element(first, nth, last, is_lower);
}

// Splits some places along their widest axis, and returns the place of the cut. The cut is the
// border nearest to the middle between two children of the highest level that has one there. So,
// within a cloud, the boxes of a node's children do not overlap. The places must span more than one
// leaf.
template <class Real>
int split(Entry<Real>* entries, Range places) {
  const int level = root_level(places);
  const Range children = children_at(level, places);
  const int cut = (children.begin + children.end) / 2 << child_size_log2(level);
  Entry<Real>* first = entries + places.begin;
  Entry<Real>* last = entries + places.end;
  select_along(widest_axis(first, last), first, entries + cut, last);
  return cut;
}

inline bool spans_leaves(Range places) {
  return !places.is_empty() && children_at(0, places).size() > 1;
}

template <class Real>
void split_to_leaves(Entry<Real>* entries, Range places) {
  if (!spans_leaves(places)) return;
  const int cut = split(entries, places);
  split_to_leaves(entries, {places.begin, cut});
  split_to_leaves(entries, {cut, places.end});
}

// Sorts entries by cloud, and returns the places of each cloud's entries that take part. The others
// go to the end of their cloud.
template <class Real>
std::vector<Range> sort_by_cloud(Entry<Real>* entries, const CloudNumbers& clouds) {
  const auto by_cloud = [&](const Entry<Real>& a, const Entry<Real>& b) {
    return clouds.of(a.row) < clouds.of(b.row);
  };
  Entry<Real>* end = entries + clouds.rows;
  if (clouds.batch && !std::is_sorted(entries, end, by_cloud)) std::sort(entries, end, by_cloud);
  std::vector<Range> result;
  for (Entry<Real>* first = entries; first < end;) {
    Entry<Real>* last = std::upper_bound(first, end, *first, by_cloud);
    const Entry<Real>* kept = std::partition(first, last, std::mem_fn(&Entry<Real>::takes_part));
    result.push_back({static_cast<int>(first - entries), static_cast<int>(kept - entries)});
    first = last;
  }
  return result;
}

template <class Real>
std::unique_ptr<Entry<Real>[]> ordered_entries(const Threads& threads, const PointSet& points) {
  auto entries = scratch_array<Entry<Real>>(points.size());
  const int64_t workers = threads.useful_for(points.size(), kElementsPerTreePoint);
  threads.split(points.size(), workers, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    for (auto row = static_cast<int>(begin); row < end; ++row)
      entries[row] = points.entry<Real>(row);
  });
  // Large pieces are split in rounds, until they are small enough to share evenly among the
  // threads.
  const int64_t largest_piece = max<int64_t>(points.size() / (4 * workers), kFanout * kFanout);
  std::vector<Range> pieces = sort_by_cloud(entries.get(), points.clouds);
  while (!pieces.empty()) {
    const auto count = std::ssize(pieces);
    std::vector<Range> halves(2 * count);
    threads.split(count, workers == 1 ? 1 : min(count, 8 * workers),
                  [&](int64_t /*part*/, int64_t begin, int64_t end) {
                    for (int64_t i = begin; i < end; ++i) {
                      const Range piece = pieces[i];
                      if (piece.size() <= largest_piece) {
                        split_to_leaves(entries.get(), piece);
                        continue;
                      }
                      const int cut = split(entries.get(), piece);
                      halves[2 * i] = {piece.begin, cut};
                      halves[2 * i + 1] = {cut, piece.end};
                    }
                  });
    std::erase_if(halves, std::mem_fn(&Range::is_empty));
    pieces = std::move(halves);
  }
  return entries;
}

}  // namespace reduce::cpu
