#include "operators/batches/placement.h"

#include <algorithm>
#include <numeric>

#include "operators/checks.h"

namespace car {
namespace {

// The product of two such sizes fits in 63 bits.
constexpr int64_t kMostInList = INT32_MAX;

void checkRange(std::span<const int64_t> list, const char* argument, int64_t most) {
  for (const int64_t entry : list) {
    if (entry < 0 || entry > most) {
      refuse(argument, " has ", entry, ", and its entries must be from 0 to ", most);
    }
  }
}

// Turns sizes into their starts, followed by the end.
Sizes startsOf(const Sizes& sizes, const char* argument) {
  Sizes starts(sizes.size() + 1);
  std::inclusive_scan(sizes.begin(), sizes.end(), starts.begin() + 1);
  if (starts.back() > kMostInList) {
    refuse(argument, " adds up to ", starts.back(), ", and may reach ", kMostInList);
  }
  return starts;
}

}  // namespace

Owners::Owners(const ShardPlacement& placement)
    : batches(placement.batchSizes.begin(), placement.batchSizes.end()),
      owners(placement.owners.begin(), placement.owners.end()),
      features(placement.features.begin(), placement.features.end()),
      byOwner(owners.size()) {
  checkRange(batches, "batch_sizes", kMostInList);
  checkRange(owners, "owners", ranks() - 1);
  checkRange(features, "features", shards() - 1);
  std::iota(byOwner.begin(), byOwner.end(), 0);
  if (features.empty()) {
    features = byOwner;
  } else if (features.size() != owners.size()) {
    refuse("features needs an entry for each of the ", shards(), " owners");
  }
  featureCount = features.empty() ? 0 : std::ranges::max(features) + 1;
  std::ranges::sort(byOwner, {}, [&](int64_t shard) { return std::pair(owners[shard], shard); });
  Sizes owned(batches.size());
  for (const int64_t owner : owners) {
    ++owned[owner];
  }
  firstSamples = startsOf(batches, "batch_sizes");
  firstShards = startsOf(owned, "owners");
}

void Owners::checkWorldSize(int worldSize) const {
  if (ranks() != worldSize) {
    refuse("batch_sizes is ", shapeOf(batches), "; it needs a size for each of ", worldSize,
           " ranks");
  }
}

void Owners::addTo(Digest& digest) const {
  for (const Sizes* list : {&batches, &owners, &features}) {
    for (const int64_t entry : *list) {
      digest.add(entry);
    }
  }
}

std::vector<Interval> checkedIntervals(const Owners& owners, std::span<const int64_t> begins,
                                       std::span<const int64_t> sizes, const char* arguments) {
  if (std::ssize(sizes) != owners.shards() || (!begins.empty() && begins.size() != sizes.size())) {
    refuse(arguments, " need an entry for each of the ", owners.shards(), " owners");
  }
  std::vector<Interval> intervals;
  for (size_t shard = 0; shard < sizes.size(); ++shard) {
    const int64_t begin = begins.empty() ? 0 : begins[shard];
    if (begin < 0 || sizes[shard] < 0 || sizes[shard] > INT64_MAX - begin) {
      refuse(arguments, " are ", begin, " and ", sizes[shard], " for shard ", shard,
             "; neither may be negative, and their sum must fit in an int64");
    }
    intervals.push_back({begin, begin + sizes[shard]});
  }
  return intervals;
}

Sizes checkedTableSizes(const Owners& owners, std::span<const Interval> intervals,
                        const char* argument) {
  std::vector<std::pair<int64_t, Interval>> sorted;
  for (size_t shard = 0; shard < intervals.size(); ++shard) {
    if (intervals[shard].begin < intervals[shard].end) {
      sorted.emplace_back(owners.features[shard], intervals[shard]);
    }
  }
  std::ranges::sort(sorted);
  sorted.erase(std::ranges::unique(sorted).begin(), sorted.end());
  Sizes sizes(owners.featureCount);
  for (const auto& [feature, interval] : sorted) {
    if (interval.begin != sizes[feature]) {
      refuse(argument, " make the shards of feature ", feature,
             interval.begin < sizes[feature] ? " overlap at " : " leave a gap at ",
             std::min(interval.begin, sizes[feature]));
    }
    sizes[feature] = interval.end;
  }
  return sizes;
}

Columns::Columns(const Owners& owners, const ShardColumns& given) {
  constexpr const char* kArguments = "column_offsets and dims";
  const auto intervals = checkedIntervals(owners, given.offsets, given.dims, kArguments);
  checkRange(given.dims, "dims", kMostInList);
  const Sizes tables = startsOf(checkedTableSizes(owners, intervals, kArguments), "dims");
  width = tables.back();
  Sizes widths(owners.ranks());
  for (int64_t packed = 0; const int64_t shard : owners.byOwner) {
    if (const int64_t dim = given.dims[shard], feature = owners.features[shard]; dim > 0) {
      shards.push_back({tables[feature] + intervals[shard].begin, packed, dim, feature});
      widths[owners.owners[shard]] += dim;
      packed += dim;
    }
  }
  firstColumns = startsOf(widths, "dims");
  std::ranges::sort(shards, {},
                    [](const Shard& each) { return std::pair(each.inResult, each.inPacked); });
}

void Columns::addTo(Digest& digest) const {
  for (const Shard& shard : shards) {
    digest.add(shard.inResult, shard.inPacked, shard.dim);
  }
}

bool Columns::isPacked() const {
  return std::ranges::all_of(shards,
                             [](const Shard& each) { return each.inResult == each.inPacked; });
}

int64_t pooledWidth(const ShardPlacement& placement, const ShardColumns& columns) {
  return Columns(Owners(placement), columns).width;
}

}  // namespace car
