// voxelize: checks, the range of cells, and how they pack into sort keys.
#include "ops/call.h"

namespace reduce::ops {
namespace {

// Of the kept points, in one column of the cells.
std::pair<int64_t, int64_t> lowest_and_highest(const Checks& checks, const VoxelGrid& grid,
                                               const Survey& survey, int column) {
  const int axis = column - grid.first_axis_column();
  if (axis < 0) return {survey.batch.lowest(), survey.batch.highest};
  // The devices find each point's cell in this mode, and those must lie in the range.
  const cpu::DefaultFloatMode mode;
  const auto cell_at = [&](uint64_t key) {
    const auto position = value_of_key<double>(key);
    const double cell = grid.cell_of(position, survey.origin[axis], axis);
    checks.require(std::fabs(cell) < kCellLimit,
                   "cell numbers must stay under 2^62 in size, but points has ", position,
                   " on axis ", axis, ", which at size ", grid.size[axis], " is cell ", cell,
                   "; use a larger size or a nearer origin");
    return static_cast<int64_t>(cell);
  };
  return {cell_at(survey.axis[axis].lowest()), cell_at(survey.axis[axis].highest)};
}

std::vector<KeyWord> key_words(const Checks& checks, const VoxelGrid& grid, const Survey& survey) {
  std::vector<KeyWord> words;
  for (int column = 0; column < grid.columns(); ++column) {
    const auto [lowest, highest] = lowest_and_highest(checks, grid, survey, column);
    const int bits = lowest == highest ? 0 : bit_width(highest - lowest);
    if (words.empty() || words.back().cell_bits + bits > 63)
      words.push_back({column, column, 0, static_cast<int64_t>(survey.kept) < grid.rows});
    KeyWord& word = words.back();
    word.end_column = column + 1;
    word.cell_bits += bits;
    word.bits[column] = bits;
    word.lowest[column] = lowest;
  }
  return words;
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
  VoxelGrid grid{.points = call.row_array(points, 0),
                 .rows = points.size(0),
                 .column_stride = points.stride(1),
                 .dimensions = static_cast<int>(points.size(1)),
                 .has_batch = is_given(batch)};
  if (grid.has_batch) grid.batch = index_array(call.keep(batch->contiguous()));
  if (is_given(origin)) grid.origin = call.row_array(*origin, 0);
  for (int axis = 0; axis < grid.dimensions; ++axis) grid.size[axis] = size[axis % size.size()];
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
    if (kept > 0) return backend.voxelize(grid, key_words(checks, grid, survey), kept, allocate);
    allocate(0);
    inverse.fill_(-1);
    offsets.zero_();
  });
  return {cells, inverse, order, offsets};
}

}  // namespace reduce::ops
