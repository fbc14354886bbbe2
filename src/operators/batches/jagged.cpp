#include "operators/batches/host_steps.h"
#include "operators/batches/staged_jagged.h"

namespace car {
namespace {

using Tensors = JaggedAllToAll::Tensors;

// Two such counts multiply to less than 2^63, and a message's starts are int32.
constexpr int64_t kMostCount = INT32_MAX - 1;

std::vector<Interval> checkedRows(const Owners& owners, const ShardRows& rows) {
  if (std::ssize(rows.tableRows) != owners.featureCount) {
    refuse("num_rows needs an entry for each of the ", owners.featureCount, " features");
  }
  Sizes counts(rows.counts.begin(), rows.counts.end());
  for (size_t i = 0; rows.offsets.empty() && rows.counts.empty() && i < owners.owners.size(); ++i) {
    counts.push_back(rows.tableRows[owners.features[i]]);
  }
  constexpr const char* kArguments = "row_offsets and row_counts";
  std::vector<Interval> intervals = checkedIntervals(owners, rows.offsets, counts, kArguments);
  const Sizes sizes = checkedTableSizes(owners, intervals, kArguments);
  std::vector<bool> hasShard(owners.featureCount);
  for (const int64_t feature : owners.features) {
    hasShard[feature] = true;
  }
  for (int64_t feature = 0; feature < owners.featureCount; ++feature) {
    if (!hasShard[feature]) {
      refuse("features lacks ", feature, ", whose indices would then go to no rank");
    }
    if (sizes[feature] != rows.tableRows[feature]) {
      refuse("num_rows is ", rows.tableRows[feature], " for feature ", feature,
             ", whose shards have ", sizes[feature], " rows");
    }
  }
  return intervals;
}

Tensors checkedInput(const JaggedInput& input, int64_t features, int64_t batch) {
  Tensors tensors{checkedIntegers(input.lengths, "lengths").layout(),
                  checkedIntegers(input.indices, "indices").layout(), std::nullopt};
  if (tensors.bags.count != features * batch) {
    refuse("lengths has ", tensors.bags.count, " entries; it needs one for each of ", features,
           " features and each of this rank's ", batch, " samples");
  }
  if (std::max(tensors.bags.count, tensors.indices.count) > kMostCount) {
    refuse("lengths and indices may each have up to ", kMostCount, " entries");
  }
  checkWeights(input.weights, input.indices, "weights");
  if (input.weights) {
    tensors.weights.emplace(*input.weights, "weights");
  }
  return tensors;
}

Tensors checkedOutput(const JaggedOutput& output, const JaggedInput& input, int64_t bags) {
  const auto dense = [](const TensorView& view, const char* argument, DType dtype, int64_t count) {
    const Layout layout(view, argument);
    if (view.dtype != dtype || layout.count != count || !layout.isFlat()) {
      refuse(argument, " must be dense, with ", count, " elements of ", name(dtype));
    }
    return layout;
  };
  const int64_t capacity = Layout(output.indices, "the output's indices").count;
  if (capacity > kMostCount) {
    refuse("capacity is ", capacity, ", and may be up to ", kMostCount);
  }
  if (input.weights.has_value() != output.weights.has_value()) {
    refuse("the input and the output must both have weights, or neither");
  }
  Tensors tensors{dense(output.offsets, "the output's offsets", input.indices.dtype, bags + 1),
                  dense(output.indices, "the output's indices", input.indices.dtype, capacity),
                  std::nullopt};
  if (input.weights && output.weights) {
    tensors.weights =
        dense(*output.weights, "the output's weights", input.weights->dtype, capacity);
  }
  if (tensors.bags.overlaps(tensors.indices) ||
      (tensors.weights &&
       (tensors.weights->overlaps(tensors.bags) || tensors.weights->overlaps(tensors.indices)))) {
    refuse("the output's tensors overlap; pass separate ones");
  }
  return tensors;
}

}  // namespace

JaggedAllToAll checkedJagged(const JaggedInput& input, const ShardPlacement& placement,
                             const ShardRows& rows, const JaggedOutput& output, Member self) {
  const Owners owners(placement);
  owners.checkWorldSize(self.worldSize);
  const std::vector<Interval> intervals = checkedRows(owners, rows);
  const Tensors given = checkedInput(input, owners.featureCount, owners.batches[self.rank]);
  const Tensors made = checkedOutput(output, input, owners.shardsOf(self.rank) * owners.samples());

  Digest digest;
  owners.addTo(digest);
  bool isWide = false;
  for (const Interval& interval : intervals) {
    digest.add(interval.begin, interval.end);
    isWide |= interval.end - interval.begin > INT32_MAX;
  }
  const DType weightType = input.weights ? input.weights->dtype : DType::kInt32;
  digest.add(weightType);
  const JaggedFormat format{
      self.worldSize, made.indices.count, static_cast<int64_t>(isWide ? 8 : 4),
      static_cast<int64_t>(input.weights ? elementBytes(weightType) : 0), weightType};
  const DigestedSpec spec{.kind = Operator::kJaggedAllToAll,
                          .count = format.capacity,
                          .dtype = input.indices.dtype,
                          .digest = digest.value()};
  const auto wordsOf = [&](int64_t from, int64_t to) {
    return format.roomFor(owners.shardsOf(to) * owners.batches[from]) / int64_t{sizeof(int64_t)};
  };
  return {self.rank,
          owners,
          intervals,
          Sizes(rows.tableRows.begin(), rows.tableRows.end()),
          given,
          input.isPadded,
          made,
          format,
          SizedExchange(spec, DType::kInt64, self.worldSize, wordsOf)};
}

void JaggedAllToAll::runOnCpu(const CpuCall& on) const {
  jagged::run(*this, HostSteps(on));
}

}  // namespace car
