// Checks the torch-free CPU code on its own, so that it can run under sanitizers and emulators.
//
// The oracle is arithmetic on 128-bit integers. Each value is an integer times one power of two,
// and pairs that cancel exactly are mixed in to span the rest of the format.
#include <cstdio>
#include <numeric>
#include <random>
#include <thread>

#include "core.h"
#include "cpu/backend.h"
#include "job/results.h"

namespace {

using namespace reduce;
using Wide = __int128;

std::mt19937_64 generator(1);
int64_t checked = 0;

int64_t below(int64_t limit) { return static_cast<int64_t>(generator() % limit); }

void require(bool condition, const char* what) {
  ++checked;
  if (condition) return;
  std::printf("wrong %s, at check %lld\n", what, static_cast<long long>(checked));
  std::exit(1);
}

void launch(int64_t workers, const std::function<void(int64_t)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(workers);
  for (int64_t worker = 0; worker < workers; ++worker) threads.emplace_back(work, worker);
}

// Rounds sum / count * 2^scale to the nearest T, ties to even. A result other than zero must be a
// normal number.
template <class T>
T expected_mean(Wide sum, int64_t count, int scale) {
  if (sum == 0 || count == 0) return 0;
  Wide numerator = sum < 0 ? -sum : sum;
  Wide denominator = count;
  const Wide limit = Wide{1} << std::numeric_limits<T>::digits;
  for (; numerator / denominator >= limit; ++scale) denominator *= 2;
  for (; numerator / denominator < limit / 2; --scale) numerator *= 2;
  const Wide twice_rest = numerator % denominator * 2;
  Wide nearest = numerator / denominator;
  if (twice_rest > denominator || (twice_rest == denominator && nearest % 2 == 1)) ++nearest;
  return std::ldexp(static_cast<T>(static_cast<int64_t>(sum < 0 ? -nearest : nearest)), scale);
}

// Random rows of `columns` values in groups, with each group's exact sums as multiples of 2^scale.
// The buffer ends with the last value, so a sanitizer sees any read past that value.
template <class T>
struct Sample {
  int64_t rows = 1 + below(int64_t{1} << below(17));
  int64_t columns = 1 + below(rows > 5000 || below(2) == 0 ? 4 : 300);
  int64_t stride = columns + below(3);
  int64_t groups = 1 + below(int64_t{1} << below(8));
  int scale = static_cast<int>(below(60)) - 60;
  std::vector<T> values = std::vector<T>((rows - 1) * stride + columns);
  std::vector<int64_t> index = std::vector<int64_t>(rows);
  std::vector<int64_t> offsets = std::vector<int64_t>(groups + 1);
  std::vector<Wide> sums = std::vector<Wide>(groups * columns);

  Sample() {
    constexpr int kDigits = std::numeric_limits<T>::digits;
    constexpr int kTop = std::numeric_limits<T>::max_exponent;
    for (int64_t& group : index) group = below(groups);
    std::sort(index.begin(), index.end());
    for (int64_t g = 0; g <= groups; ++g) {
      offsets[g] = std::lower_bound(index.begin(), index.end(), g) - index.begin();
    }
    const int64_t spread = 1 + below(45);
    const bool cancels = below(2) == 0;
    for (int64_t row = 0; row < rows; ++row) {
      const bool pair = cancels && row + 1 < rows && index[row] == index[row + 1] && below(4) == 0;
      for (int64_t c = 0; c < columns; ++c) {
        const int64_t integer = below(int64_t{2} << (kDigits - 1)) * (1 - 2 * below(2));
        const auto shift =
            static_cast<int>(pair ? below(2 * kTop) - kTop - kDigits - scale : below(spread));
        values[row * stride + c] = std::ldexp(static_cast<T>(integer), scale + shift);
        if (pair) values[(row + 1) * stride + c] = -values[row * stride + c];
        if (!pair) sums[index[row] * columns + c] += integer * (Wide{1} << shift);
      }
      row += pair ? 1 : 0;
    }
  }

  Job job(const Outputs& outputs) const {
    Job job;
    job.groups = groups;
    job.rows = rows;
    job.values = {{values.data(), kDTypeOf<T>, stride}, 1};
    job.columns = columns;
    job.layout = GroupLayout::kSegments;
    job.list = {offsets.data()};
    job.set_outputs(outputs);
    job.result_dtype = kDTypeOf<T>;
    return job;
  }

  void require_means(std::vector<T>& means, const char* what) const {
    for (int64_t k = 0; k < groups * columns; ++k) {
      const int64_t count = offsets[k / columns + 1] - offsets[k / columns];
      require(means[k] == expected_mean<T>(sums[k], count, scale), what);
      means[k] = NAN;
    }
  }
};

template <class T>
void check_means(Backend& backend, const Sample<T>& sample) {
  std::vector<T> means(sample.sums.size());
  Job job = sample.job({.divide_by = DivideBy::kCount, .result = means.data()});
  backend.reduce(job);
  sample.require_means(means, "segment mean");

  Job buffered = job;
  buffered.skip_nonfinite = true;
  backend.reduce(buffered);
  sample.require_means(means, "mean of finite rows");

  const float weight = 0.5;
  Job weighted = job;
  weighted.weights = {{&weight, DType::kFloat32}};
  weighted.divide_by = DivideBy::kWeight;
  backend.reduce(weighted);
  sample.require_means(means, "weighted mean");

  job.layout = GroupLayout::kIndex;
  job.list = {sample.index.data()};
  backend.reduce(job);
  sample.require_means(means, "scatter mean");

  Job reversed = job;
  const std::vector<int64_t> falling(sample.index.rbegin(), sample.index.rend());
  reversed.values = {
      {&sample.values[(sample.rows - 1) * sample.stride], kDTypeOf<T>, -sample.stride}, 1};
  reversed.list = {falling.data()};
  backend.reduce(reversed);
  sample.require_means(means, "unsorted scatter mean");

  Job gathered = weighted;
  std::vector<int64_t> backwards(sample.rows);
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  gathered.layout = GroupLayout::kIndex;
  gathered.list = {falling.data()};
  gathered.values.gather = {{backwards.data()}, sample.rows};
  backend.reduce(gathered);
  sample.require_means(means, "weighted scatter mean through a gather");

  std::vector<int64_t> states(means.size() * kStateWords);
  backend.reduce(sample.job({.states = states.data()}));
  job.values = {{states.data(), DType::kInt64}};
  job.columns = static_cast<int64_t>(means.size());
  backend.finish(job);
  sample.require_means(means, "mean of a state");
}

// Sums `layers` ranges of `inner` rows, with one row skipped between ranges. An N-d job and a
// gathered job that describe these same rows must give the same sums.
template <class T>
void check_nd_layout(Backend& backend, const Sample<T>& sample) {
  const int64_t inner = 1 + below(sample.rows);
  const int64_t layers = (sample.rows + 1) / (inner + 1);
  std::vector<int64_t> order(inner * layers);
  for (int64_t row = 0; row < inner * layers; ++row) order[row] = row + row / inner;
  const std::vector<int64_t> offsets{0, inner * layers};
  std::vector<T> expected(sample.columns);
  Job gathered = sample.job({.result = expected.data()});
  gathered.set_groups({1, offsets[1], {offsets.data()}, GroupLayout::kSegments});
  gathered.values.gather = {{order.data()}, sample.rows};
  backend.reduce(gathered);

  const NdLayout nd_layout{{1, {{sample.columns, 1}}},
                           {2, {{inner, sample.stride}, {layers, (inner + 1) * sample.stride}}}};
  std::vector<T> sums(sample.columns);
  Job nd = sample.job({.result = sums.data()});
  nd.set_groups({.groups = 1, .rows = offsets[1]});
  nd.nd_layout = &nd_layout;
  backend.reduce(nd);
  require(sums == expected, "sum over two axes");
}

template <class T>
void check_minima(Backend& backend, const Sample<T>& sample) {
  std::vector<T> minima(sample.sums.size());
  backend.reduce(sample.job({.combine = Combine::kExtremes, .minimum = minima.data()}));
  std::vector<T> expected(minima.size(), INFINITY);
  for (int64_t row = 0; row < sample.rows; ++row) {
    for (int64_t c = 0; c < sample.columns; ++c) {
      T& least = expected[sample.index[row] * sample.columns + c];
      least = std::min(least, sample.values[row * sample.stride + c]);
    }
  }
  std::replace(expected.begin(), expected.end(), T{INFINITY}, T{0});
  require(minima == expected, "minimum");
}

// Every weight is 1/2, which scales each term exactly, so the result must be half the exact sum.
void check_weighted_sums(Backend& backend, const Sample<float>& sample) {
  const std::vector<float> weights(sample.rows * sample.columns, 0.5F);
  std::vector<float> sums(sample.sums.size());
  for (const int64_t span : {int64_t{1}, int64_t{3}, sample.columns}) {
    Job job = sample.job({.result = sums.data()});
    job.weights = {{{weights.data(), DType::kFloat32, sample.columns}, 1}, span};
    backend.reduce(job);
    for (size_t k = 0; k < sums.size(); ++k)
      require(std::exchange(sums[k], NAN) == expected_mean<float>(sample.sums[k], 2, sample.scale),
              "weighted sum");
  }
}

// float64 copies of the values go through different loops, and must give the same covariances.
void check_covariances(Backend& backend, const Sample<float>& sample) {
  const int64_t columns = min(sample.columns, OuterTerm::kMaxColumns);
  const auto covariances = [&](const auto& values, DType dtype) {
    std::vector<float> means(sample.groups * columns);
    std::vector<double> centers(means.size());
    std::vector<uint32_t> matrices(means.size() * columns);
    Job job = sample.job(
        {.divide_by = DivideBy::kCount, .result = means.data(), .precise_result = centers.data()});
    job.values = {{values.data() + sample.columns - columns, dtype, sample.stride}, 1};
    job.columns = columns;
    backend.covariance(job,
                       {.divide_by = DivideBy::kCount, .correction = 1, .result = matrices.data()});
    return matrices;
  };
  const std::vector<double> copies(sample.values.begin(), sample.values.end());
  require(covariances(sample.values, DType::kFloat32) == covariances(copies, DType::kFloat64),
          "covariance");
}

// Checks the gradient of a maximum, which its ties share equally, and the dot products that give
// the gradient of weights.
template <class T>
void check_derivatives(Backend& backend, const Sample<T>& sample) {
  const int64_t columns = sample.columns;
  std::vector<T> maxima(sample.sums.size());
  std::vector<int32_t> counts(maxima.size());
  std::vector<uint8_t> ties(sample.rows * tie_bytes(columns));
  Job job = sample.job({.combine = Combine::kExtremes, .maximum = maxima.data()});
  job.ties = {ties.data(), counts.data()};
  backend.reduce(job);

  const std::vector<T> ones(maxima.size(), 1);
  const OfGroups shares{{{{ones.data(), kDTypeOf<T>, columns}, 1}}};
  const Spread spread{.shares = shares,
                      .divisors = {{{{counts.data(), DType::kInt32, columns}, 1}}},
                      .ties = {ties.data(), tie_bytes(columns)}};
  const Members members{job, {}, columns, columns};
  std::vector<T> gradient(sample.rows * columns);
  backend.elementwise(members, Store<Spread, T>{spread, {gradient.data(), kDTypeOf<T>, columns}});
  std::vector<T> totals(sample.rows);
  backend.dots(members, {{shares, {{{{ones.data(), kDTypeOf<T>}, 1}}}},
                         {totals.data(), kDTypeOf<T>, 1},
                         columns,
                         sizeof(T) == 8});

  std::vector<int32_t> found(counts.size());
  for (int64_t row = 0; row < sample.rows; ++row) {
    require(totals[row] == static_cast<T>(columns), "dot product");
    for (int64_t c = 0, k = sample.index[row] * columns; c < columns; ++c, ++k) {
      const bool is_highest = sample.values[row * sample.stride + c] == maxima[k];
      found[k] += is_highest ? 1 : 0;
      require(gradient[row * columns + c] == (is_highest ? 1 / static_cast<T>(counts[k]) : 0),
              "share of a tie");
    }
  }
  require(found == counts, "count of ties");
}

// For each finite, non-negative value of a 16-bit type, the mean and the minimum of three copies
// must be that value.
template <class T>
void check_halves(Backend& backend) {
  constexpr Format kFormat = format_of(kDTypeOf<T>);
  std::vector<uint16_t> every(kFormat.infinity());
  std::iota(every.begin(), every.end(), 0);
  Job job;
  job.groups = 1;
  job.rows = 3;
  job.columns = static_cast<int64_t>(every.size());
  job.values = {{every.data(), kDTypeOf<T>}, 1};
  std::vector<uint16_t> results(every.size());
  for (const Outputs& outputs :
       {Outputs{.divide_by = DivideBy::kCount, .result = results.data()},
        Outputs{.combine = Combine::kExtremes, .minimum = results.data()}}) {
    std::fill(results.begin(), results.end(), 1);
    job.set_outputs(outputs);
    job.result_dtype = kDTypeOf<T>;
    backend.reduce(job);
    require(results == every, "16-bit value");
  }
}

void check_voxels(Backend& backend) {
  std::vector<float> points(1 + below(100'000));
  for (float& point : points) point = below(9) == 0 ? NAN : static_cast<float>(below(1 << 14)) / 4;
  points[0] = 0;
  VoxelGrid grid;
  grid.points = {points.data(), DType::kFloat32, 1};
  grid.rows = static_cast<int64_t>(points.size());
  grid.dimensions = 1;
  grid.size[0] = 1;
  const auto kept = static_cast<int64_t>(backend.bounding_box(grid).kept);
  std::vector<int64_t> cells;
  std::vector<int64_t> offsets;
  std::vector<int64_t> inverse(points.size());
  std::vector<int64_t> order(kept);
  backend.voxelize(grid, {{0, 1, 12, true, {12}, {0}}}, kept, [&](int64_t voxels) {
    cells.resize(voxels);
    offsets.resize(voxels + 1);
    return Voxels{cells.data(), inverse.data(), order.data(), offsets.data()};
  });
  require(std::is_sorted(cells.begin(), cells.end()) && offsets.back() == kept, "voxel order");
  for (size_t row = 0; row < points.size(); ++row) {
    require(std::isnan(points[row]) ? inverse[row] == -1
                                    : cells[inverse[row]] == static_cast<int64_t>(points[row]),
            "voxel");
  }
}

// Whole coordinates make all distances exact, and many of them tie.
template <class Real>
void check_neighbors(Backend& backend) {
  const auto rows = static_cast<int>(1 + below(int64_t{1} << below(12)));
  std::vector<Real> points(rows * kAxes);
  for (Real& coordinate : points) coordinate = static_cast<Real>(below(12));
  NeighborSearch search{.are_own_queries = true,
                        .k = static_cast<int>(1 + below(kMaxNeighbors)),
                        .distance_dtype = kDTypeOf<Real>,
                        .chunk_size = 700};
  search.points =
      search.queries = {{{points.data(), kDTypeOf<Real>, kAxes}, 1}, kAxes, {{}, rows, rows}};
  std::vector<int64_t> indices(rows * search.k);
  std::vector<Real> distances(indices.size());
  search.lists = {indices.data(), distances.data()};
  backend.find_neighbors(search, [](int /*slots*/) {});
  for (int query = 0; query < rows; query += 1 + rows / 20) {
    std::vector<std::array<Real, 5>> all;
    for (int row = 0; row < rows; ++row) {
      const Real* point = &points[row * kAxes];
      Real distance = 0;
      for (int axis = 0; axis < kAxes; ++axis) {
        const Real offset = point[axis] - points[query * kAxes + axis];
        distance += offset * offset;
      }
      all.push_back({distance, point[0], point[1], point[2], static_cast<Real>(row)});
    }
    std::sort(all.begin(), all.end());
    all.resize(max(rows, search.k), {INFINITY, 0, 0, 0, -1});
    for (int rank = 0; rank < search.k; ++rank) {
      require(distances[query * search.k + rank] == all[rank][0] &&
                  indices[query * search.k + rank] == static_cast<int64_t>(all[rank][4]),
              "neighbour");
    }
  }
}

}  // namespace

int main() try {
  std::feclearexcept(FE_ALL_EXCEPT);
  {
    const cpu::DefaultFloatMode mode;
    volatile double third = 1;
    third = third / 3;
  }
  require(std::fetestexcept(FE_INEXACT) == 0, "flags after a call");
  const char* sets[] = {"DEFAULT", "AVX2", "AVX512"};
  for (int round = 0; round < 90; ++round) {
    cpu::CpuBackend backend(1 + below(4), launch, cpu::widest_loops(sets[round % 3]));
    const Sample<float> narrow;
    const Sample<double> wide;
    check_means(backend, narrow);
    check_means(backend, wide);
    check_minima(backend, narrow);
    check_minima(backend, wide);
    check_nd_layout(backend, narrow);
    if (round % 5 != 0) continue;
    check_nd_layout(backend, wide);
    check_weighted_sums(backend, narrow);
    check_covariances(backend, narrow);
    check_derivatives(backend, narrow);
    check_derivatives(backend, wide);
    check_neighbors<float>(backend);
    check_neighbors<double>(backend);
    if (round % 10 != 0) continue;
    check_halves<Float16>(backend);
    check_halves<BFloat16>(backend);
    check_voxels(backend);
  }
  std::printf("%lld checks passed\n", static_cast<long long>(checked));
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
