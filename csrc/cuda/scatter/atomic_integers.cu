// The atomic scatter route for integer sums and for extremes. Each cell is an unsigned integer,
// which rows add to or raise, so the order of the atomics cannot matter.
//
// The fields are the sums of the columns, or else the ranks of their maxima and then of their
// minima, as far as those are wanted. A last field tells whether the group has any row, if the
// other fields cannot tell.
#include "cuda/scatter/atomic_table.cuh"

namespace reduce::cuda {
namespace {

// A cell. `Word` has 32 bits for the extremes of narrow values, and otherwise 64.
template <Combine kHow, class Word>
struct IntegerCell {
  Word word;

  REDUCE_DEVICE void merge(IntegerCell other) {
    word = kHow == Combine::kIntegerSum ? word + other.word : max(word, other.word);
  }
};

REDUCE_INLINE int value_fields(const Job& job) {
  return static_cast<int>(job.columns) * (job.minimum != nullptr && job.maximum != nullptr ? 2 : 1);
}

// An empty group has cells of 0. For a sum, 0 is also the usual fill. For an extreme, only a 64-bit
// integer can have rank 0, since the one float with such a key is a NaN.
bool needs_presence_field(const Job& job) {
  return job.combine == Combine::kIntegerSum ? job.fill != 0 : job.values.dtype >= DType::kUInt64;
}

// Loads what each row adds to its cell. The wanted extreme has the highest rank of all numbers, and
// a NaN ranks above it.
template <Combine kHow, class Word>
REDUCE_DEVICE void load_words(const Job& job, const ThreadCells& cells,
                              Word (&word)[ThreadCells::kRows]) {
  const bool is_second = cells.field >= job.columns;
  const bool is_minimum = kHow == Combine::kExtremes && (job.maximum == nullptr || is_second);
  const auto columns = static_cast<int>(job.columns);
  const auto values =
      cells.column_of(job.values, min(cells.field - (is_second ? columns : 0), columns - 1));
  const auto take_float = [&](int i, int /*k*/, auto value) {
    word[i] = value != value ? ~Word{0} : is_minimum ? ~key_of(value) : key_of(value);
  };
  if constexpr (sizeof(Word) == 4) {
    values.read_narrow(cells.step, take_float);
  } else if (kHow == Combine::kExtremes && is_float(job.values.dtype)) {
    values.template read<double>(cells.step, take_float);
  } else {
    values.read_integers(cells.step, [&](int i, int /*k*/, int64_t value) {
      word[i] = is_minimum ? ~integer_term(job, value) : integer_term(job, value);
    });
  }
}

template <Combine kHow, class Word>
__global__ void __maxnreg__(kRegistersFor1536)
    scatter_words(const __grid_constant__ Job job, const __grid_constant__ AtomicTable table,
                  Word* words, bool reads_first) {
  constexpr int kRows = ThreadCells::kRows;
  let_successor_start();
  const ThreadCells cells = table.cells_of(job, thread_in_grid(), static_cast<int>(blockIdx.y));
  Word word[kRows];
  load_words<kHow>(job, cells, word);

  // Reading a rank first spares most atomics of a large group. A table that has several slices
  // is not read, since its groups are mostly small.
  Word seen[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (kHow == Combine::kExtremes && reads_first && cells.cell[i] >= 0)
      seen[i] = __ldcg(words + cells.cell[i]);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (cells.field >= value_fields(job)) word[i] = 1;
    if (cells.cell[i] < 0 || word[i] <= seen[i]) word[i] = 0;
  }
  const auto add = [&](int cell, Word amount) {
    if (amount == 0) return;
    kHow == Combine::kIntegerSum ? atomicAdd(words + cell, amount)
                                 : atomicMax(words + cell, amount);
  };
  const auto combine = [](Word first, Word second) {
    IntegerCell<kHow, Word> both{first};
    both.merge({second});
    return PairOf<Word>{both.word, 0};
  };
  table.combine_crowded(cells, word, combine, add);
#pragma unroll
  for (int i = 0; i < kRows; ++i) add(cells.cell[i], word[i]);
}

template <Combine kHow, class Word>
__global__ void __maxnreg__(kRegistersFor2048)
    store_words(const __grid_constant__ Job job, const __grid_constant__ AtomicTable table,
                const Word* words) {
  wait_for_predecessor();
  const auto look_ahead = [&](int cell) { prefetch(words + cell); };
  table.for_each_output(look_ahead, [&](TableOutput output) {
    const auto total_of = [&](int field) {
      const auto read = [&](int cell) { return IntegerCell<kHow, Word>{words[cell]}; };
      return static_cast<BitsOf<Word>>(table.total_of(output, field, read).word);
    };
    const auto first = total_of(output.column);
    const int fields = value_fields(job);
    const auto second = fields > job.columns ? total_of(fields / 2 + output.column) : ~first;
    const auto presence = table.fields > fields ? total_of(fields) : first;
    if (!output.stores) return;
    const Target target{output.group, output.column, presence != 0 ? 1 : 0};
    if constexpr (kHow == Combine::kIntegerSum) {
      store_total(job, target, IntegerSum<uint64_t>{first});
    } else {
      using Ranks = Extremes<BitsOf<Word>>;
      store_total(job, target,
                  job.maximum != nullptr ? Ranks{second, first} : Ranks{first, second});
    }
  });
}

template <Combine kHow, class Word>
void scatter_words_of(Context& context, const Job& job) {
  AtomicTable table(context, job, value_fields(job) + needs_presence_field(job), sizeof(Word));
  auto* words =
      reinterpret_cast<Word*>(table.take_memory(context, job, table.cells() * sizeof(Word)));
  launch(context, scatter_words<kHow, Word>, table.scattering_shape(job), job, table, words,
         kHow == Combine::kExtremes && table.slices() == 1);
  launch(context, store_words<kHow, Word>, table.storing_shape(context, kRegistersFor2048), job,
         table, words);
}

}  // namespace

void scatter_integers_atomically(Context& context, const Job& job) {
  using Wide = unsigned long long;
  if (job.combine == Combine::kIntegerSum)
    return scatter_words_of<Combine::kIntegerSum, Wide>(context, job);
  if (job.has_narrow_terms()) return scatter_words_of<Combine::kExtremes, unsigned>(context, job);
  scatter_words_of<Combine::kExtremes, Wide>(context, job);
}

}  // namespace reduce::cuda
