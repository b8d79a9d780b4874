// The operators behind VoxelAccumulator, whose arrays job/voxel_table.h describes. They change
// those in place, and are for eager calls alone.
#include <torch/library.h>

#include "ops/call.h"

namespace reduce::ops {
namespace {

// A contiguous int64 array of that rank.
int64_t* words_of(const Checks& checks, const char* name, const Tensor& tensor, int64_t rank) {
  checks.require(tensor.dim() == rank && tensor.is_contiguous(), name,
                 " must be contiguous, and of rank ", rank);
  checks.typed(name, tensor, at::kLong, tensor.sym_sizes());
  return tensor.mutable_data_ptr<int64_t>();
}

CellTable table_of(const Checks& checks, const Tensor& held) {
  const Tensor& table = checks.input();
  auto* entries = reinterpret_cast<uint64_t*>(words_of(checks, "table", table, 1));
  const int64_t* cells = words_of(checks, "held", held, 2);
  const auto slots = static_cast<uint64_t>(table.size(0));
  checks.require(std::has_single_bit(slots), "table must have a power of two of slots");
  return {entries, slots, cells, held.size(0), held.size(1)};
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
    chunk.columns[k] = rows.size(1);
  }
  return chunk;
}

void run_step(const Tensor& like, int64_t items, const TableStep& step) {
  run_on(like.device(), [&](Backend& backend) { backend.for_each(items, step); });
}

Tensor find_cells(const Tensor& table, const Tensor& held, const Tensor& cells) {
  const Checks checks("_find_cells", "table", table);
  FindCells step{table_of(checks, held), words_of(checks, "cells", cells, 2)};
  checks.shape("cells", cells, {cells.size(0), held.size(1)}, "held");
  Tensor rows = new_result(table, {cells.size(0)}, at::kLong);
  step.rows = rows.mutable_data_ptr<int64_t>();
  run_step(table, cells.size(0), step);
  return rows;
}

void enter_cells(const Tensor& table, const Tensor& held, int64_t first) {
  const Checks checks("_enter_cells", "table", table);
  const EnterCells step{table_of(checks, held), first};
  checks.require(0 <= first && first <= held.size(0), "first must be a row of held");
  run_step(table, held.size(0) - first, step);
}

// Rows are reached at random, so it matters that these get huge pages.
Tensor grown(const Tensor& rows, at::IntArrayRef shape) {
  const Checks checks("_grown", "rows", rows);
  checks.require(
      rows.dim() == 2 && shape.size() == 2 && rows.size(0) <= shape[0] && rows.size(1) <= shape[1],
      "rows must be a matrix that fits in shape");
  Tensor result = new_result(rows, c10::fromIntArrayRefSlow(shape), rows.scalar_type());
  const Tensor top = result.narrow(0, 0, rows.size(0));
  top.narrow(1, 0, rows.size(1)).copy_(rows);
  top.slice(1, rows.size(1)).zero_();
  result.slice(0, rows.size(0)).zero_();
  return result;
}

Tensor mark_words(const Tensor& points, const Tensor& features, const Tensor& voxels) {
  const ChunkRows chunk = chunk_of(Checks("_mark_words", "points", points), features, voxels);
  Tensor marks = at::zeros({chunk.words()}, points.options().dtype(at::kBool));
  run_step(points, points.size(0),
           MarkWords{chunk, static_cast<uint8_t*>(marks.mutable_data_ptr())});
  return marks;
}

void add_words(const Tensor& points, const Tensor& features, const Tensor& voxels,
               const Tensor& places, const Tensor& sums) {
  const Checks checks("_add_words", "points", points);
  const AddWords step{chunk_of(checks, features, voxels), words_of(checks, "places", places, 1),
                      words_of(checks, "sums", sums, 2), sums.size(0), sums.size(1)};
  checks.require(step.width > 0, "sums must have a column for the counts");
  checks.shape("places", places, {step.chunk.words()});
  run_step(points, points.size(0), step);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  const auto define = [&](auto kernel, const char* schema) {
    library.def(schema);
    for (const auto device : {at::kCPU, at::kCUDA})
      library.impl(torch::schema(schema).name().c_str(), device, kernel);
  };
  define(TORCH_FN(grown), "_grown(Tensor rows, int[] shape) -> Tensor");
  define(TORCH_FN(find_cells), "_find_cells(Tensor table, Tensor held, Tensor cells) -> Tensor");
  define(TORCH_FN(enter_cells), "_enter_cells(Tensor(a!) table, Tensor held, int first) -> ()");
  define(TORCH_FN(mark_words),
         "_mark_words(Tensor points, Tensor features, Tensor voxels) -> Tensor");
  define(TORCH_FN(add_words),
         "_add_words(Tensor points, Tensor features, Tensor voxels, Tensor places, "
         "Tensor(a!) sums) -> ()");
}

}  // namespace reduce::ops
