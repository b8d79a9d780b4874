// How the terms of a piece combine, and the choice among those ways.
#include <memory>

#include "cpu/backend.h"
#include "cpu/schedule.h"
#include "job/results.h"

namespace reduce::cpu {
namespace {

// Totals for one piece. Only those in use are cleared, since most pieces have a few.
template <class Total>
class Totals {
 public:
  REDUCE_INLINE Total* cleared(int count) {
    auto* totals = reinterpret_cast<Total*>(storage_);
    for (int i = 0; i < count; ++i) new (totals + i) Total();
    return totals;
  }

 private:
  alignas(Total) char storage_[kMaxLanes * sizeof(Total)];
};

// Estimates first; outputs that they leave open are read again into wide sums.
template <class T>
class SumReducer {
 public:
  SumReducer(const Job& job, InstructionSet set) : job_(job), set_(set) {}

  template <class Spread>
  REDUCE_INLINE void run(const Piece& piece, const Spread& spread) {
    if (job_.operation == Operation::kState) return run_exactly(piece, spread);
    Estimate* sums = estimates_.cleared(piece.sums);
    const int64_t count = spread(piece, sums, adder());
    const int step = job_.sums_per_output();
    int first_open = piece.sums;
    int end_open = 0;
    for (int sum = 0; sum < piece.sums; sum += step) {
      const Target target = target_of(piece, sum, count);
      if (job_.weights ? try_store_weighted(job_, target, sums[sum], sums[sum + 1])
                       : try_store(job_, target, sums[sum])) {
        continue;
      }
      first_open = smaller(first_open, sum);
      end_open = sum + step;
    }
    if (end_open == 0) return;
    run_exactly({piece.group, piece.rows, piece.first_sum + first_open, end_open - first_open},
                spread);
  }

 private:
  auto adder() const {
    return [this](const Piece& piece, auto* sums) { return add_terms<T>(set_, job_, piece, sums); };
  }

  Target target_of(const Piece& piece, int sum, int64_t count) const {
    const int64_t number = piece.first_sum + sum;
    return {piece.group, job_.weights ? number / 2 : number, count};
  }

  template <class Spread>
  void run_exactly(const Piece& piece, const Spread& spread) {
    wide_sums_.assign(piece.sums, WideSum());
    const int64_t count = spread(piece, wide_sums_.data(), adder());
    const int step = job_.sums_per_output();
    for (int sum = 0; sum < piece.sums; sum += step) {
      int64_t work[kExactWorkWords];
      for (int64_t part = 0; part < step; ++part) {
        std::copy_n(wide_sums_[sum + part].view().word, kWideWords, work + part * kWideWords);
      }
      store_exact(job_, target_of(piece, sum, count), work, layout_for<double>());
    }
  }

  const Job& job_;
  InstructionSet set_;
  Totals<Estimate> estimates_;
  std::vector<WideSum> wide_sums_;
};

template <class T>
struct FindExtremes {
  using Total = Extremes<std::conditional_t<std::is_integral_v<T>, uint64_t, BitsOf<T>>>;

  static int64_t add(InstructionSet set, const Job& job, const Piece& piece, Total* totals) {
    if constexpr (std::is_integral_v<T>) {
      return add_integers<T>(job, piece, totals, [&](Total& total, T value) {
        total.add(key_of_integer(static_cast<int64_t>(value), job.values.kind));
      });
    } else {
      return add_values<T>(set, job, piece, totals);
    }
  }

  static void store(const Job& job, Target target, Total total) {
    store_extremes(job, target, total);
  }
};

template <class T>
struct AddIntegers {
  using Total = IntegerSum;

  static int64_t add(InstructionSet /*set*/, const Job& job, const Piece& piece, Total* totals) {
    return add_integers<T>(job, piece, totals,
                           [](Total& total, T value) { total.add(static_cast<uint64_t>(value)); });
  }

  static void store(const Job& job, Target target, Total total) {
    store_integer_sum(job, target, total);
  }
};

// For ways to combine that are exact as they stand.
template <class Combiner>
class OnePassReducer {
 public:
  OnePassReducer(const Job& job, InstructionSet set) : job_(job), set_(set) {}

  template <class Spread>
  void run(const Piece& piece, const Spread& spread) {
    auto* totals = totals_.cleared(piece.sums);
    const int64_t count = spread(piece, totals, [this](const Piece& part, auto* own) {
      return Combiner::add(set_, job_, part, own);
    });
    for (int sum = 0; sum < piece.sums; ++sum) {
      Combiner::store(job_, {piece.group, piece.first_sum + sum, count}, totals[sum]);
    }
  }

 private:
  const Job& job_;
  InstructionSet set_;
  Totals<typename Combiner::Total> totals_;
};

template <class Function>
void with_element_type(Kind kind, const Function& function) {
  switch (kind) {
    case Kind::kUInt8:
      return function(uint8_t{});
    case Kind::kInt8:
      return function(int8_t{});
    case Kind::kUInt16:
      return function(uint16_t{});
    case Kind::kInt16:
      return function(int16_t{});
    case Kind::kUInt32:
      return function(uint32_t{});
    case Kind::kInt32:
      return function(int32_t{});
    case Kind::kUInt64:
      return function(uint64_t{});
    case Kind::kInt64:
      return function(int64_t{});
    default:
      return with_float_type(kind, function);
  }
}

}  // namespace

void CpuBackend::reduce(const Job& job) {
  with_element_type(job.values.kind, [&]<class T>(T /*zero*/) {
    if (job.operation == Operation::kExtremes) {
      schedule<OnePassReducer<FindExtremes<T>>>(job, threads_, set_);
    } else if (job.operation != Operation::kIntegerSum) {
      schedule<SumReducer<T>>(job, threads_, set_);
    } else if constexpr (std::is_integral_v<T>) {
      schedule<OnePassReducer<AddIntegers<T>>>(job, threads_, set_);
    }
  });
}

void CpuBackend::finish(const Job& job) {
  threads_.split(job.columns, threads_.useful_for(job.columns * kStateWords),
                 [&](int64_t /*part*/, int64_t begin, int64_t end) {
                   int64_t work[kExactWorkWords];
                   for (int64_t output = begin; output < end; ++output) {
                     store_from_state(job, output, work);
                   }
                 });
}

}  // namespace reduce::cpu
