// The elementwise operation that gives each member the three terms whose sums are its group's
// WeightSums. It is applied once to each member, as if the members had one column.
#pragma once

#include "elementwise/packs.h"
#include "job/weights.h"

namespace reduce {

struct WeightTerms {
  OfRows weights;  // of a float type
  WeightSummary summary;
  WeightSums* terms = nullptr;
  double* ratios = nullptr;  // if wanted: each weight over the largest magnitude in its group

  template <int kCount>
  REDUCE_INLINE void apply(const Member& member, int64_t /*column*/) const {
    WeightSums row_terms{};
    double ratio = 0;
    if (member.is_kept()) {
      const double weight = Tile<double, 1>{member, 0}.load(weights)[0];
      const double scaled = summary.scale(member.group).scaled(weight);
      row_terms = weight == summary.highest[member.group] ? WeightSums{1, 0, 0}
                                                          : WeightSums{0, scaled, scaled * scaled};
      if (ratios != nullptr && weight != 0) ratio = weight / summary.largest(member.group);
    }
    terms[member.number] = row_terms;
    if (ratios != nullptr) ratios[member.number] = ratio;
  }
};

}  // namespace reduce
