// Builds the search tree, and shares the work of `neighbors`, `eigh` and `normals` among the
// threads.
#include "cpu/backend.h"
#include "cpu/kd_order.h"

namespace reduce::cpu {
namespace {

// Some queries take longer than others, so each thread takes this many whenever it comes free.
constexpr int kQueriesPerTask = 256;
// One matrix takes about as long as reading this many elements does.
constexpr int64_t kElementsPerMatrix = 128;

// Fills a leaf, and returns its box.
template <class Real>
Box<Real> fill_leaf(const KdTree<Real>& tree, int leaf, int size) {
  Box<Real> box;
  for (int lane = 0; lane < kFanout; ++lane) {
    const int place = leaf * kFanout + lane;
    if (place < size) box.merge(Box<Real>::of(tree.entries.get(), place), tree.entries.get());
    for (int axis = 0; axis < kAxes; ++axis)
      tree.leaves[leaf].at[axis][lane] = place < size ? tree.entries[place].at[axis] : NAN;
  }
  return box;
}

template <class Real>
Box<Real> box_of(const Node<Real>& node, const Entry<Real>* entries) {
  Box<Real> box;
  for (int lane = 0; lane < kFanout; ++lane) box.merge(node.box(lane), entries);
  return box;
}

template <class Real>
KdTree<Real> build_tree(const Threads& threads, const PointSet& points) {
  const Range places{0, points.size()};
  KdTree<Real> tree{ordered_entries<Real>(threads, points),
                    scratch_array<Leaf<Real>>(ceil_div(places.end, kFanout))};
  for (int level = 0; !places.is_empty() && level <= root_level(places); ++level) {
    const int children = children_at(level, places).end;
    const int64_t nodes = ceil_div(children, kFanout);
    tree.nodes[level] = scratch_array<Node<Real>>(nodes);
    const auto describe = [&](int64_t /*part*/, int64_t begin, int64_t end) {
      for (auto child = static_cast<int>(begin); child < end; ++child) {
        const Box<Real> box = child >= children ? Box<Real>{}
                              : level == 0
                                  ? fill_leaf(tree, child, places.end)
                                  : box_of(tree.nodes[level - 1][child], tree.entries.get());
        tree.nodes[level][child / kFanout].set_box(child % kFanout, box);
      }
    };
    threads.split(nodes * kFanout, threads.useful_for(children, kFanout * kAxes), describe);
  }
  return tree;
}

}  // namespace

void CpuBackend::find_neighbors(const NeighborSearch& search, Callback<int> after_chunk) {
  with_distance_type(search, [&]<class Real>(Real /*zero*/) {
    const KdTree<Real> tree = build_tree<Real>(threads_, search.points);
    // In this order, one query after another finds its leaves in the cache.
    const auto others =
        search.are_own_queries ? nullptr : ordered_entries<Real>(threads_, search.queries);
    const Entry<Real>* queries = search.are_own_queries ? tree.entries.get() : others.get();
    search.for_each_chunk([&](Range chunk) {
      const int count = chunk.size();
      threads_.run(ceil_div(count, kQueriesPerTask), [&](int64_t task) {
        const auto first = static_cast<int>(task * kQueriesPerTask);
        loops_.of<Real>().search_tree(search, tree, queries + chunk.begin,
                                      {first, min(count, first + kQueriesPerTask)});
      });
      after_chunk(count);
    });
  });
}

void CpuBackend::eigh(const Eigh& eigh) {
  with_float_type(eigh.matrices.dtype, [&]<class T>(T /*zero*/) {
    auto* values = static_cast<StoredBitsOf<T>*>(eigh.values);
    auto* vectors = static_cast<StoredBitsOf<T>*>(eigh.vectors);
    threads_.split(eigh.count, threads_.useful_for(eigh.count, kElementsPerMatrix),
                   [&](int64_t /*part*/, int64_t begin, int64_t end) {
                     for (int64_t number = begin; number < end; ++number) {
                       eigh.solve<T>(number, values + number * eigh.columns,
                                     vectors + number * eigh.columns * eigh.columns);
                     }
                   });
  });
}

void CpuBackend::normals(const Normals& normals) {
  threads_.split(normals.slots, threads_.useful_for(normals.slots, kElementsPerMatrix),
                 [&](int64_t /*part*/, int64_t begin, int64_t end) {
                   for (auto slot = static_cast<int>(begin); slot < end; ++slot)
                     normals.store(slot);
                 });
}

}  // namespace reduce::cpu
