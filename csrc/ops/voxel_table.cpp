// The operators behind VoxelAccumulator. job/voxel_table.h and job/voxel_sums.h describe the
// accumulator's arrays. The operators change those arrays in place, and serve only eager calls.
#include <ATen/ops/searchsorted.h>
#include <c10/core/InferenceMode.h>

#include "ops/call.h"
#include "ops/library.h"

namespace reduce::ops {
namespace {

// Checks that `tensor` is contiguous int64 of the given rank, and returns its data.
int64_t* words_of(const Checks& checks, const char* name, const Tensor& tensor, int64_t rank) {
  checks.require(tensor.dim() == rank && tensor.is_contiguous(), name,
                 " must be contiguous, and of rank ", rank);
  checks.typed(name, tensor, at::kLong, tensor.sym_sizes());
  return tensor.mutable_data_ptr<int64_t>();
}

CellTable cell_table_of(const Checks& checks, const Tensor& slots, const Tensor& held) {
  auto* entries = reinterpret_cast<uint64_t*>(words_of(checks, "slots", slots, 1));
  const int64_t* cells = words_of(checks, "held", held, 2);
  const auto count = static_cast<uint64_t>(slots.size(0));
  checks.require(std::has_single_bit(count), "slots must have a power of two of entries");
  return {entries, count, cells, held.size(0), held.size(1)};
}

EnterCells entry_of(const Checks& checks, const Tensor& slots, const Tensor& held, int64_t first) {
  const EnterCells step{cell_table_of(checks, slots, held), first};
  checks.require(0 <= first && first <= held.size(0), "first must be a row of held");
  return step;
}

// The returned table points to memory that `call` keeps alive.
SumTable sum_table_of(const Checks& checks, Call& call, const Tensor& places,
                      at::TensorList blocks) {
  checks.require(!blocks.empty(), "blocks must not be empty");
  int64_t* first = words_of(checks, "blocks", blocks[0], 2);
  const int64_t rows = blocks[0].size(0);
  const int64_t first_width = blocks[0].size(1);
  checks.require(first_width > 0, "blocks must have a column for the counts");
  std::vector<StridedWords> later;
  for (const Tensor& block : blocks.slice(1)) {
    int64_t* words = words_of(checks, "blocks", block, 2);
    checks.require(block.size(0) == rows, "blocks must have the same rows");
    for (int64_t k = 0; k < block.size(1); ++k) later.push_back({words + k, block.size(1)});
  }
  const auto count = static_cast<int64_t>(later.size());
  const Tensor on_host = at::empty({count * int64_t{sizeof(StridedWords)}}, at::kByte);
  std::ranges::copy(later, static_cast<StridedWords*>(on_host.mutable_data_ptr()));
  const void* on_device = call.keep(on_host.to(places.device())).const_data_ptr();
  return {first,
          first_width,
          static_cast<const StridedWords*>(on_device),
          first_width + count,
          rows,
          words_of(checks, "places", places, 1),
          places.size(0)};
}

ChosenVoxels chosen_voxels_of(const Checks& checks, Call& call, const Tensor& places,
                              at::TensorList blocks, const Tensor& rows) {
  return {sum_table_of(checks, call, places, blocks), words_of(checks, "rows", rows, 1)};
}

// Whether each superaccumulator word has a place in the table, as bool
// [columns, kSuperaccumulatorWords].
Tensor placed_words(const Tensor& places) {
  return places.ne(0).view({-1, kSuperaccumulatorWords});
}

Tensor numbers_of(const Tensor& chosen) { return chosen.flatten().nonzero().flatten(); }

WordList word_list_of(Call& call, const Tensor& numbers, int64_t columns) {
  const Tensor first_words = at::arange(columns + 1, numbers.options()).mul(kSuperaccumulatorWords);
  const Tensor& starts = call.keep(at::searchsorted(numbers, first_words));
  return {numbers.const_data_ptr<int64_t>(), starts.const_data_ptr<int64_t>(), columns};
}

ChunkRows chunk_of(const Checks& checks, const Tensor& features, const Tensor& voxels) {
  const Tensor& points = checks.input();
  ChunkRows chunk{.voxels = words_of(checks, "voxels", voxels, 1)};
  for (const int k : {0, 1}) {
    const Tensor& rows = k == 0 ? points : features;
    const char* name = k == 0 ? "points" : "features";
    checks.real(name, rows);
    checks.require(rows.dim() == 2 && rows.size(0) == voxels.size(0), name,
                   " must be a matrix with a row for each of voxels");
    chunk.arrays[k] = {Call(rows.device()).row_array(rows, 0), rows.stride(1)};
    chunk.widths[k] = rows.size(1);
  }
  return chunk;
}

void run_step(const Tensor& like, int64_t items, const TableStep& step) {
  run_on(like.device(), [&](Backend& backend) { backend.for_each(items, step); });
}

// Python raises KeyboardInterrupt only between operators. So that an addition cannot be left half
// done, a single operator runs all the checks and then makes all the changes. It sets `applied`,
// which tells an interrupted caller that the addition was made.
void apply_addition(const Checks& checks, const EnterCells& entry, int64_t items,
                    const TableStep& addition, const Tensor& applied) {
  checks.require(applied.is_cpu() && applied.dtype() == at::kBool && applied.numel() == 1,
                 "applied must be one bool on the CPU");
  run_step(checks.input(), entry.table.rows - entry.first, entry);
  run_step(checks.input(), items, addition);
  *applied.mutable_data_ptr<bool>() = true;
}

Tensor find_cells(const Tensor& slots, const Tensor& held, const Tensor& cells) {
  const Checks checks("_find_cells", "slots", slots);
  FindCells step{cell_table_of(checks, slots, held), words_of(checks, "cells", cells, 2)};
  checks.shape("cells", cells, {cells.size(0), held.size(1)}, "held");
  Tensor rows = new_result(slots, {cells.size(0)}, at::kLong);
  step.rows = rows.mutable_data_ptr<int64_t>();
  run_step(slots, cells.size(0), step);
  return rows;
}

void enter_cells(const Tensor& slots, const Tensor& held) {
  run_step(slots, held.size(0), entry_of(Checks("_enter_cells", "slots", slots), slots, held, 0));
}

// Copies the blocks side by side into a new tensor of `shape`, with zeros below and to the right.
// The table's rows are accessed at random, so it matters that the result gets huge pages.
Tensor joined_blocks(at::TensorList blocks, at::IntArrayRef shape) {
  TORCH_CHECK(!blocks.empty() && shape.size() == 2, "reduce::_joined: needs blocks and two sizes");
  // The table is later changed in place. Outside inference mode, torch forbids that for a tensor
  // that was made inside it.
  const c10::InferenceMode normal_tensors(false);
  Tensor result = new_result(blocks[0], c10::fromIntArrayRefSlow(shape), at::kLong);
  const Tensor top = result.narrow(0, 0, blocks[0].size(0));
  int64_t width = 0;
  for (const Tensor& block : blocks) {
    top.narrow(1, width, block.size(1)).copy_(block);
    width += block.size(1);
  }
  top.slice(1, width).zero_();
  result.slice(0, top.size(0)).zero_();
  return result;
}

Tensor mark_words(const Tensor& points, const Tensor& features, const Tensor& voxels) {
  const ChunkRows chunk = chunk_of(Checks("_mark_words", "points", points), features, voxels);
  Tensor marks =
      at::zeros({chunk.columns() * kSuperaccumulatorWords}, points.options().dtype(at::kBool));
  run_step(points, points.size(0),
           MarkWords{chunk, static_cast<uint8_t*>(marks.mutable_data_ptr())});
  return marks;
}

void add_chunk(const Tensor& points, const Tensor& features, const Tensor& voxels,
               const Tensor& order, const Tensor& slots, const Tensor& held, int64_t first,
               const Tensor& places, at::TensorList blocks, const Tensor& applied) {
  const Checks checks("_add_chunk", "points", points);
  Call call(points.device());
  const AddChunk step{chunk_of(checks, features, voxels),
                      sum_table_of(checks, call, places, blocks),
                      words_of(checks, "order", order, 1), order.size(0)};
  checks.require(step.kept <= voxels.size(0), "order must not be longer than voxels");
  checks.shape("places", places, {step.columns() * kSuperaccumulatorWords});
  apply_addition(checks, entry_of(checks, slots, held, first), points.size(0), step, applied);
}

void add_sums(const Tensor& counts, const Tensor& words, const Tensor& sums, const Tensor& rows,
              const Tensor& slots, const Tensor& held, int64_t first, const Tensor& places,
              at::TensorList blocks, const Tensor& applied) {
  const Checks checks("_add_sums", "rows", rows);
  Call call(rows.device());
  checks.typed("sums", sums, at::kInt, {rows.numel(), words.numel()});
  checks.shape("counts", counts, rows.sym_sizes());
  const AddSums step{chosen_voxels_of(checks, call, places, blocks, rows),
                     words_of(checks, "counts", counts, 1),
                     call.keep(sums.contiguous()).const_data_ptr<int32_t>(),
                     words_of(checks, "words", words, 1), words.size(0)};
  apply_addition(checks, entry_of(checks, slots, held, first), rows.size(0), step, applied);
}

// Propagates the carries of the voxels in `rows`. Returns the numbers of the words that may then be
// nonzero, and each voxel's values of those words. These are the words that have a place, and the
// limb above each such limb, which takes its carry.
std::tuple<Tensor, Tensor> carried_words(const Tensor& places, at::TensorList blocks,
                                         const Tensor& rows) {
  constexpr int kLimbs = layout_for<double>().limbs;
  const Checks checks("_carried_words", "places", places);
  Call call(places.device());
  const ChosenVoxels voxels = chosen_voxels_of(checks, call, places, blocks, rows);
  const Tensor needed = placed_words(places);
  needed.slice(1, 1, kLimbs).logical_or_(needed.slice(1, 0, kLimbs - 1).clone());
  Tensor numbers = numbers_of(needed);
  Tensor sums = new_result(places, {rows.size(0), numbers.size(0)}, at::kInt);
  const WordList list = word_list_of(call, numbers, needed.size(0));
  run_step(places, rows.size(0), CarryWords{voxels, list, sums.mutable_data_ptr<int32_t>()});
  return {numbers, sums};
}

Tensor voxel_means(const Tensor& places, at::TensorList blocks, const Tensor& rows, int64_t begin,
                   int64_t end, ScalarType dtype) {
  const Checks checks("_voxel_means", "places", places);
  Call call(places.device());
  const ChosenVoxels voxels = chosen_voxels_of(checks, call, places, blocks, rows);
  const Tensor placed = placed_words(places);
  checks.require(0 <= begin && begin <= end && end <= placed.size(0),
                 "begin and end must be columns of places");
  Tensor means = new_result(places, {rows.size(0), end - begin}, checks.result_type("mean", dtype));
  const Job job{{{.groups = rows.size(0)}},
                {.columns = end - begin},
                outputs_for("mean", means, checks.fill_bits(std::nullopt, dtype))};
  const Tensor numbers = numbers_of(placed);
  run_step(places, rows.size(0),
           RoundMeans{voxels, word_list_of(call, numbers, placed.size(0)), begin, job});
  return means;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  const Traits eager{.is_eager_only = true};
  // The last arguments of _add_chunk and _add_sums. Both operators enter the rows of `held` from
  // `first` on into the hash table.
  const std::string to_table =
      "Tensor(a!) slots, Tensor held, int first, Tensor places, Tensor(b!)[] blocks, "
      "Tensor(c!) applied) -> ()";
  define<joined_blocks>(library, "_joined(Tensor[] blocks, int[] shape) -> Tensor", eager);
  define<find_cells>(library, "_find_cells(Tensor slots, Tensor held, Tensor cells) -> Tensor",
                     eager);
  define<enter_cells>(library, "_enter_cells(Tensor(a!) slots, Tensor held) -> ()", eager);
  define<mark_words>(library,
                     "_mark_words(Tensor points, Tensor features, Tensor voxels) -> Tensor", eager);
  define<add_chunk>(
      library,
      ("_add_chunk(Tensor points, Tensor features, Tensor voxels, Tensor order, " + to_table)
          .c_str(),
      eager);
  define<add_sums>(
      library,
      ("_add_sums(Tensor counts, Tensor words, Tensor sums, Tensor rows, " + to_table).c_str(),
      eager);
  define<carried_words>(
      library, "_carried_words(Tensor places, Tensor[] blocks, Tensor rows) -> (Tensor, Tensor)",
      eager);
  define<voxel_means>(
      library,
      "_voxel_means(Tensor places, Tensor[] blocks, Tensor rows, int begin, int end, "
      "ScalarType dtype) -> Tensor",
      eager);
}

}  // namespace reduce::ops
