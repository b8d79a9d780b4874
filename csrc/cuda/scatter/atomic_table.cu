// Prepares the memory of an AtomicTable.
#include "cuda/scatter/atomic_table.cuh"

namespace reduce::cuda {
namespace {

template <class Word>
__global__ void fill_words(Word* words, int64_t count, Word fill) {
  for (int64_t k = thread_in_grid(); k < count; k += threads_in_grid()) words[k] = fill;
}

void fill_results(Context& context, const Job& job, void* results, DType dtype, uint64_t bits) {
  if (results == nullptr) return;
  const int64_t count = job.groups * job.columns;
  with_word_type(dtype, [&]<class Word>(Word /*zero*/) {
    launch(context, fill_words<Word>, one_wave(context, count), static_cast<Word*>(results), count,
           static_cast<Word>(bits));
  });
}

}  // namespace

// The leaders and the table share one allocation and one memset, as each costs the host time.
char* AtomicTable::take_memory(Context& context, const Job& job, int64_t bytes,
                               int64_t uncleared_bytes) {
  const bool has_leaders = slots < job.groups;
  const int64_t leader_bytes = has_leaders ? in_whole_lines(job.groups * sizeof(int)) : 0;
  const int64_t slot_bytes = has_leaders ? in_whole_lines(slots * sizeof(int)) : 0;
  char* memory = context.scratch<char>(slot_bytes + leader_bytes + bytes + uncleared_bytes);
  if (has_leaders) {
    slot_groups = reinterpret_cast<int*>(std::exchange(memory, memory + slot_bytes));
    leaders = reinterpret_cast<int*>(memory);
    for (void* results : {job.result, job.minimum, job.maximum})
      fill_results(context, job, results, job.result_dtype, job.fill);
    fill_results(context, job, job.precise_result, DType::kFloat64, job.precise_bits(NAN));
  }
  clear(context, memory, leader_bytes + bytes);
  return memory + leader_bytes;
}

}  // namespace reduce::cuda
