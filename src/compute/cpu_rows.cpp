#include <vector>

#include "compute/cpu_tiles.h"
#include "format/bags.h"

namespace car {
namespace {

template <class From, class To>
void sumRows(const RowSum& task) {
  using A = Accumulator<From>;
  auto* to = reinterpret_cast<To*>(task.to.data);
  Tile<A> tile;
  for (int64_t row = 0; row < task.rows; ++row) {
    const auto [begin, end] = task.termsOf(row);
    for (int64_t first = 0; first < task.to.width; first += kTile) {
      const int64_t size = std::min(kTile, task.to.width - first);
      std::fill_n(tile.data(), size, static_cast<A>(-0.0));
      for (int64_t term = begin; term < end; ++term) {
        addTo(tile.data(), task.rowOf<From>(term) + first, std::min(size, task.from.width - first));
      }
      for (int64_t i = 0; task.divisor > 1 && i < size; ++i) {
        tile[i] = average(tile[i], task.divisor);
      }
      to = std::transform(tile.data(), tile.data() + size, to,
                          [](A sum) { return narrow<To>(sum); });
    }
  }
}

}  // namespace

void CpuRows::group(const Layout& indices, std::span<const int64_t> /*runs*/, int64_t tableRows,
                    const Groups& groups, GroupCount* groupCount) {
  GroupCount found{0, -1, 0};
  std::vector<std::pair<int64_t, int64_t>> sorted;
  sorted.reserve(indices.count);
  Elements(indices).forEach(0, indices.count, [&](int64_t position, int64_t index) {
    if (index >= 0 && index < tableRows) {
      sorted.emplace_back(index, position);
    } else if (found.strayPosition < 0) {
      found = {0, position, index};
    }
  });
  std::ranges::sort(sorted);
  for (int64_t i = 0; i < std::ssize(sorted); ++i) {
    if (i == 0 || sorted[i].first != sorted[i - 1].first) {
      groups.keys[found.groups] = sorted[i].first;
      groups.starts[found.groups++] = i;
    }
    groups.positions[i] = sorted[i].second;
  }
  groups.starts[found.groups] = std::ssize(sorted);
  std::fill(groups.keys + found.groups, groups.keys + roundUp(found.groups, Groups::kKeyPadding),
            tableRows);
  *groupCount = found;
}

void CpuRows::sum(const RowSum& task) {
  visitRowTypes(task.from.dtype, task.to.dtype, [&]<class From, class To>(From, To) {
    vectorized(bestVectorLevel(), [&] { sumRows<From, To>(task); });
  });
}

}  // namespace car
