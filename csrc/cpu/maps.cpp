// Runs maps and dot products over the members of a grouping.
#include "cpu/backend.h"
#include "cpu/members.h"

namespace reduce::cpu {
namespace {

// The copies stay in registers across the stores.
template <class Map>
void map_members(const Members members, const Map map, RowRange numbers) {
  for_each_member(members, numbers, [&](const Member& member) REDUCE_INLINE_LAMBDA {
    int64_t first = 0;
    for (int64_t end = members.span; first < members.columns; end += members.span) {
      if constexpr (kTakesTiles<Map>) {
        for (; first + 16 <= end; first += 16) map.template apply<16>(member, first);
        for (; first + 4 <= end; first += 4) map.template apply<4>(member, first);
        for (; first + 3 <= end; first += 3) map.template apply<3>(member, first);
      }
      for (; first < end; ++first) map.template apply<1>(member, first);
    }
  });
}

template <class Work>
void add_products(const Members members, const Dots dots, RowRange numbers) {
  const int lanes = dots.lanes();
  for_each_member(members, numbers, [&](const Member& member) REDUCE_INLINE_LAMBDA {
    for (int64_t head = 0; head < dots.result.columns; ++head) {
      Work totals[Dots::kMaxLanes];
      totals[0] = 0;
      for (int lane = 0; member.is_kept() && lane < lanes; ++lane)
        totals[lane] = dots.lane_total<Work>(member, head, lane);
      for (int apart = 1; member.is_kept() && apart < lanes; apart *= 2) {
        for (int lane = 0; lane < lanes; lane += 2 * apart) totals[lane] += totals[lane + apart];
      }
      dots.result.store(member.number, head, Pack<Work, 1>{totals[0]});
    }
  });
}

}  // namespace

void CpuBackend::map(const Members& members, const RowMap& map) {
  split_members(threads_, members, [&](RowRange numbers) {
    std::visit([&](const auto& own) { map_members(members, own, numbers); }, map);
  });
}

void CpuBackend::dots(const Members& members, const Dots& dots) {
  split_members(threads_, members, [&](RowRange numbers) {
    (dots.in_float64 ? add_products<double> : add_products<float>)(members, dots, numbers);
  });
}

}  // namespace reduce::cpu
