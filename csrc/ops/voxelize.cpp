// voxelize: checks, the range of cells, and how they pack into sort keys.
#include "cpu/float_mode.h"
#include "ops/call.h"

namespace reduce::ops {
namespace {

struct CellRange {
  int64_t lowest;
  int64_t highest;
};

std::vector<CellRange> cell_ranges(const Checks& checks, const VoxelGrid& grid,
                                   const Survey& survey) {
  // The devices find each point's cell in this mode, and those must lie in the ranges.
  const cpu::DefaultFloatMode mode;
  std::vector<CellRange> ranges;
  if (grid.has_batch) {
    ranges.push_back(
        {static_cast<int64_t>(survey.batch.lowest()), static_cast<int64_t>(survey.batch.highest)});
  }
  for (int axis = 0; axis < grid.dimensions; ++axis) {
    const auto cell_at = [&](uint64_t key) {
      const auto position = value_of_key<double>(key);
      const double cell = grid.cell_of(position, survey.origin[axis], axis);
      checks.require(std::fabs(cell) < kCellLimit,
                     "cell numbers must stay under 2^62 in size, but ", "points has ", position,
                     " on axis ", axis, ", which at size ", grid.size[axis], " is cell ", cell,
                     "; use a larger size or a nearer origin");
      return static_cast<int64_t>(cell);
    };
    ranges.push_back({cell_at(survey.axis[axis].lowest()), cell_at(survey.axis[axis].highest)});
  }
  return ranges;
}

std::vector<KeyWord> key_words(const std::vector<CellRange>& ranges, bool drops_rows) {
  std::vector<KeyWord> words;
  for (int column = 0; column < static_cast<int>(ranges.size()); ++column) {
    const int64_t extent = ranges[column].highest - ranges[column].lowest;
    const int bits = extent == 0 ? 0 : bit_width(extent);
    if (words.empty() || words.back().cell_bits + bits > 63)
      words.push_back({column, column, 0, drops_rows});
    KeyWord& word = words.back();
    word.end_column = column + 1;
    word.cell_bits += bits;
    word.bits[column] = bits;
    word.lowest[column] = ranges[column].lowest;
  }
  return words;
}

VoxelGrid grid_of(Call& call, const Tensor& points, at::ArrayRef<double> size,
                  const OptionalTensor& batch, const OptionalTensor& origin) {
  VoxelGrid grid;
  grid.points = call.row_array(points, 0);
  grid.rows = points.size(0);
  grid.column_stride = points.stride(1);
  grid.dimensions = static_cast<int>(points.size(1));
  grid.has_batch = is_given(batch);
  if (grid.has_batch) grid.batch = index_array(call.contiguous(*batch));
  if (is_given(origin)) grid.origin = call.row_array(*origin, 0);
  for (int axis = 0; axis < grid.dimensions; ++axis)
    grid.size[axis] = size[size.size() == 1 ? 0 : axis];
  return grid;
}

}  // namespace

void check_voxelize(const Tensor& points, at::ArrayRef<double> size, const OptionalTensor& batch,
                    const OptionalTensor& origin) {
  const Checks checks("voxelize", "points", points);
  checks.floats("points", points);
  checks.require(points.dim() == 2 && holds(points.sym_size(1).sym_ge(1)) &&
                     holds(points.sym_size(1).sym_le(kMaxDimensions)),
                 "points must have shape [N, D] with D from 1 to ", kMaxDimensions,
                 ", but has shape ", points.sym_sizes());
  const c10::SymInt dimensions = points.sym_size(1);
  checks.require(size.size() == 1 || holds(dimensions.sym_eq(static_cast<int64_t>(size.size()))),
                 "size must have 1 or ", dimensions, " entries, but has ", size.size());
  for (const double entry : size) {
    // By its bits, so that a subnormal counts in any floating-point mode.
    checks.require(std::bit_cast<int64_t>(entry) > 0 && is_finite(entry),
                   "size must be positive and finite, but has ", entry);
  }
  if (is_given(batch)) checks.one_for_each_row("batch", *batch);
  if (is_given(origin)) {
    checks.floats("origin", *origin);
    checks.same_device("origin", *origin);
    checks.shape("origin", *origin, {dimensions});
  }
}

std::tuple<Tensor, Tensor, Tensor, Tensor> voxelize(const Tensor& points, at::ArrayRef<double> size,
                                                    const OptionalTensor& batch,
                                                    const OptionalTensor& origin) {
  check_voxelize(points, size, batch, origin);
  const Checks checks("voxelize", "points", points);
  Call call(points.device());
  const VoxelGrid grid = grid_of(call, points, size, batch, origin);
  const auto options = points.options().dtype(at::kLong);
  Tensor cells;
  Tensor inverse = at::empty({grid.rows}, options);
  Tensor order;
  Tensor offsets;
  run_on(points.device(), [&](Backend& backend) {
    const Survey survey = backend.survey(grid);
    for (const double entry : survey.origin)
      checks.require(is_finite(entry), "origin must be finite, but has ", entry);
    const auto kept = static_cast<int64_t>(survey.kept);
    order = at::empty({kept}, options);
    const auto allocate = [&](int64_t voxels) {
      cells = at::empty({voxels, grid.columns()}, options);
      offsets = at::empty({voxels + 1}, options);
      return Voxels{cells.mutable_data_ptr<int64_t>(), inverse.mutable_data_ptr<int64_t>(),
                    order.mutable_data_ptr<int64_t>(), offsets.mutable_data_ptr<int64_t>()};
    };
    if (kept > 0) {
      backend.voxelize(grid, key_words(cell_ranges(checks, grid, survey), kept < grid.rows), kept,
                       allocate);
      return;
    }
    allocate(0);
    inverse.fill_(-1);
    offsets.zero_();
  });
  return {cells, inverse, order, offsets};
}

}  // namespace reduce::ops
