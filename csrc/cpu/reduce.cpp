// How the terms of a piece combine, and the choice among those ways.
#include <new>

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
  alignas(Total) char storage_[(kTileColumns + 1) * sizeof(Total)];
};

// Estimates first; outputs that they leave open are read again into wide sums.
template <class T>
class SumReducer {
 public:
  SumReducer(const Job& job, const Loops& loops) : job_(job), loops_(loops) {}

  void run(const Piece& piece, const Threads& threads) {
    if (job_.operation == Operation::kState) return run_exactly(piece, threads);
    Estimate* sums = estimates_.cleared(totals_of(job_, piece));
    const int64_t count = add_shared(threads, job_, piece, sums, adder());
    int first_open = piece.outputs;
    int end_open = 0;
    for (int c = 0; c < piece.outputs; ++c) {
      const Target target{piece.group, piece.first_output + c, count};
      if (job_.weights ? try_store_weighted(job_, target, sums[c], sums[piece.outputs])
                       : try_store(job_, target, sums[c])) {
        continue;
      }
      first_open = smaller(first_open, c);
      end_open = c + 1;
    }
    if (end_open == 0) return;
    run_exactly({piece.group, piece.rows, piece.first_output + first_open, end_open - first_open},
                threads);
  }

 private:
  auto adder() const {
    return
        [this](const Piece& piece, auto* sums) { return add_terms<T>(loops_, job_, piece, sums); };
  }

  void run_exactly(const Piece& piece, const Threads& threads) {
    wide_sums_.assign(totals_of(job_, piece), WideSum());
    const int64_t count = add_shared(threads, job_, piece, wide_sums_.data(), adder());
    for (int c = 0; c < piece.outputs; ++c) {
      int64_t work[kExactWorkWords];
      std::copy_n(wide_sums_[c].view().word, kWideWords, work);
      if (job_.weights) std::copy_n(wide_sums_.back().view().word, kWideWords, work + kWideWords);
      store_exact(job_, {piece.group, piece.first_output + c, count}, work, layout_for<double>());
    }
  }

  const Job& job_;
  const Loops& loops_;
  Totals<Estimate> estimates_;
  std::vector<WideSum> wide_sums_;
};

template <class T>
struct FindExtremes {
  using Total = Extremes<std::conditional_t<kIsInteger<T>, uint64_t, BitsOf<T>>>;

  static int64_t add(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
    if constexpr (kIsInteger<T>) {
      return add_each_integer<T>(job, piece, totals, [&](Total& total, T value) {
        total.add(key_of_integer(static_cast<int64_t>(value), job.values.kind));
      });
    } else {
      return add_values<T>(loops, job, piece, totals);
    }
  }

  static void store(const Job& job, Target target, Total total) {
    store_extremes(job, target, total);
  }
};

template <class T>
struct AddIntegers {
  using Total = IntegerSum;

  static int64_t add(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
    if (piece.outputs == 1 && job.has_consecutive_rows()) {
      const T* first = static_cast<const T*>(job.values.data) +
                       piece.first_output * job.column_stride + piece.rows.begin;
      totals->add(loops.add_integers(first, job.values.kind, piece.rows.size()));
      return piece.rows.size();
    }
    return add_each_integer<T>(
        job, piece, totals, [](Total& total, T value) { total.add(static_cast<uint64_t>(value)); });
  }

  static void store(const Job& job, Target target, Total total) {
    store_integer_sum(job, target, total);
  }
};

// For ways to combine that are exact as they stand.
template <class Combiner>
class OnePassReducer {
 public:
  OnePassReducer(const Job& job, const Loops& loops) : job_(job), loops_(loops) {}

  void run(const Piece& piece, const Threads& threads) {
    auto* totals = totals_.cleared(piece.outputs);
    const int64_t count = add_shared(
        threads, job_, piece, totals,
        [this](const Piece& part, auto* own) { return Combiner::add(loops_, job_, part, own); });
    for (int c = 0; c < piece.outputs; ++c)
      Combiner::store(job_, {piece.group, piece.first_output + c, count}, totals[c]);
  }

 private:
  const Job& job_;
  const Loops& loops_;
  Totals<typename Combiner::Total> totals_;
};

}  // namespace

void CpuBackend::reduce(const Job& job) {
  const auto reduce_as = [&]<class T>(T /*zero*/) {
    if (job.operation == Operation::kExtremes) {
      schedule<OnePassReducer<FindExtremes<T>>>(job, threads_, loops_);
    } else if (job.operation != Operation::kIntegerSum) {
      schedule<SumReducer<T>>(job, threads_, loops_);
    } else if constexpr (kIsInteger<T>) {
      schedule<OnePassReducer<AddIntegers<T>>>(job, threads_, loops_);
    }
  };
  if (is_float(job.values.kind)) return with_float_type(job.values.kind, reduce_as);
  with_integer_type(job.values.kind, reduce_as);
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
