#include <limits>

#include "operators/batches/host_steps.h"
#include "operators/batches/staged_pooled.h"

namespace car {
namespace {

using Shape = std::array<int64_t, 2>;

// Returns the part of a matrix with this shape that starts at `first`.
Layout partOf(const TensorView& matrix, Shape first, Shape shape) {
  const Shape strides = matrix.strides.empty() ? Shape{matrix.sizes[1], 1}
                                               : Shape{matrix.strides[0], matrix.strides[1]};
  const int64_t offset = (first[0] * strides[0]) + (first[1] * strides[1]);
  auto* data = static_cast<std::byte*>(matrix.data);
  return {{shape[0] * shape[1] == 0 ? data : data + (offset * elementBytes(matrix.dtype)),
           matrix.dtype, shape, strides},
          "a part"};
}

Layout checkedMatrix(const TensorView& view, const char* argument, const Shape& shape) {
  if (!isFloating(view.dtype) || !std::ranges::equal(view.sizes, shape)) {
    refuse(argument, " is ", name(view.dtype), " ", shapeOf(view.sizes),
           "; by batch_sizes, owners and dims it must be floating, with the shape ",
           shapeOf(shape));
  }
  return {view, argument};
}

Layout checkedOutput(const TensorView& view, const Shape& shape) {
  const Layout output = checkedMatrix(view, "output", shape);
  if (!output.isFlat()) {
    refuse("output must be dense, and aligned to its elements");
  }
  return output;
}

DigestedSpec withDigest(DigestedSpec spec, const Owners& owners, const Columns& columns,
                        bool reverse) {
  Digest digest;
  digest.add(spec.digest, reverse);
  owners.addTo(digest);
  columns.addTo(digest);
  spec.count = columns.width;
  spec.digest = digest.value();
  return spec;
}

// Each shard is a whole table to its owner, since its indices count from its first row.
std::vector<Shard> checkedShards(std::span<const Shard> given, const Owners& owners,
                                 const ShardColumns& columns, int rank) {
  if (std::ssize(given) != owners.shardsOf(rank)) {
    refuse("shards has ", given.size(), " tensors, and owners gives this rank ",
           owners.shardsOf(rank));
  }
  std::vector<Shard> shards(given.begin(), given.end());
  for (int64_t place = owners.firstShards[rank]; Shard& shard : shards) {
    shard.embeddingDim = columns.dims[owners.byOwner[place++]];
    shard.rowOffset = 0;
    shard.tableRows = shard.rows;
    if (shard.format == TableFormat::kDense && shard.dtype == DType::kFloat64) {
      refuse("shards cannot be float64, since their sums travel as float32");
    }
  }
  return shards;
}

}  // namespace

PooledExchange::PooledExchange(Owners itsOwners, Columns itsColumns, int itsRank, DigestedSpec spec,
                               DType wireType, bool isReverse)
    : owners(std::move(itsOwners)),
      columns(std::move(itsColumns)),
      rank(itsRank),
      reverse(isReverse),
      exchange(withDigest(spec, owners, columns, reverse), wireType, owners.ranks(),
               [&](int64_t from, int64_t to) {
                 return owners.batches[reverse ? from : to] * columns.widthOf(reverse ? to : from);
               }) {}

Rearrangement PooledExchange::between(const TensorView& owned, const TensorView& packed) const {
  std::vector<Layout> rows;
  std::vector<Layout> stripes;
  for (int64_t peer = 0; peer < owners.ranks(); ++peer) {
    rows.push_back(
        partOf(owned, {owners.firstSamples[peer], 0}, {owners.batches[peer], owned.sizes[1]}));
    stripes.push_back(
        partOf(packed, {0, columns.firstColumns[peer]}, {batch(), columns.widthOf(peer)}));
  }
  return reverse ? exchange.between(std::move(stripes), std::move(rows), {owned, "output"})
                 : exchange.between(std::move(rows), std::move(stripes), {packed, "output"});
}

// A kernel moves whole vectors, and counts the bytes of a tensor in 32 bits.
bool PooledExchange::canFuse() const {
  constexpr int64_t kMostElements = UINT32_MAX / sizeof(double);
  const MoveMethod method = exchange.method();
  const size_t bytes = elementBytes(exchange.spec().dtype);
  const auto isWholeVectors = [&](const Columns::Shard& shard) {
    return shard.dim * bytes % kVectorBytes == 0;
  };
  return (method == MoveMethod::kPushed || method == MoveMethod::kStreamed) &&
         std::ranges::all_of(columns.shards, isWholeVectors) &&
         exchange.spec().whole <= kMostElements;
}

PooledAllToAll checkedPooled(const TensorView& input, const ShardPlacement& placement,
                             const ShardColumns& columns, const TensorView& output,
                             const PooledOptions& options, Member self) {
  const Owners owners(placement);
  owners.checkWorldSize(self.worldSize);
  checkCodec(input.dtype, options.codec);
  const DigestedSpec spec{
      .kind = Operator::kPooledAllToAll, .dtype = input.dtype, .codec = options.codec};
  PooledExchange pooled(owners, Columns(owners, columns), self.rank, spec, input.dtype,
                        options.reverse);
  if (pooled.columns.packedWidth() != pooled.columns.width) {
    refuse("features and column_offsets give two shards the same columns; sum those with ",
           "car_reducescatter");
  }
  const auto [from, to] = options.reverse ? std::pair(pooled.resultShape(), pooled.ownedShape())
                                          : std::pair(pooled.ownedShape(), pooled.resultShape());
  const Layout read = checkedMatrix(input, "input", from);
  if (checkedOutput(output, to).overlaps(read) || output.dtype != input.dtype) {
    refuse("output must have the dtype of input, and must not overlap it");
  }
  return {std::move(pooled), options.reverse ? output : input, options.reverse ? input : output};
}

PooledLookup checkedPooledLookup(std::span<const Shard> shards, const TensorView& indices,
                                 const TensorView& offsets, const ShardPlacement& placement,
                                 const ShardColumns& columns, const TensorView& output,
                                 const PooledLookupOptions& options, Member self) {
  const Owners owners(placement);
  owners.checkWorldSize(self.worldSize);
  checkCodec(DType::kFloat32, options.codec);
  if (!options.modes.empty() && std::ssize(options.modes) != owners.featureCount) {
    refuse("modes needs an entry for each of the ", owners.featureCount, " features");
  }
  Sizes areMeans(owners.featureCount);
  Digest digest;
  for (size_t feature = 0; feature < options.modes.size(); ++feature) {
    areMeans[feature] = options.modes[feature] == BagMode::kMean ? 1 : 0;
  }
  for (const int64_t isMean : areMeans) {
    digest.add(isMean);
  }
  const DigestedSpec spec{.kind = Operator::kPooledLookup,
                          .dtype = output.dtype,
                          .codec = options.codec,
                          .digest = digest.value()};
  PooledExchange pooled(owners, Columns(owners, columns), self.rank, spec, DType::kFloat32, false);
  checkedIntegers(indices, "indices");
  checkWeights(options.weights, indices, "per_sample_weights");
  std::optional<Layout> lengths;
  if (options.lengths) {
    lengths = checkedIntegers(*options.lengths, "lengths").layout();
  }
  if (const int64_t bags = owners.featureCount * pooled.batch();
      lengths ? lengths->count != bags : std::ranges::count(areMeans, 1) > 0) {
    refuse("lengths must have this rank's ", bags, " bags, and is needed for a mean");
  }
  if (const int64_t bags = owners.shardsOf(self.rank) * owners.samples();
      checkedIntegers(offsets, "offsets").size() != bags + 1) {
    refuse("offsets needs the starts of this rank's ", bags, " bags, and the end of the last");
  }
  const Layout result = checkedOutput(output, pooled.resultShape());
  return {std::move(pooled), checkedShards(shards, owners, columns, self.rank),
          indices,           offsets,
          options.weights,   std::move(areMeans),
          lengths,           result};
}

EmbeddingBags PooledLookup::bagsInto(const TensorView& sums, const Topology& topology) const {
  return checkedBags(shards, indices, offsets, sums,
                     {.includeLastOffset = true, .weights = weights}, topology);
}

void PooledAllToAll::runOnCpu(const CpuCall& on) const {
  pooled::run(*this, HostSteps(on));
}

// The peers must get this rank's part of the call, even if its indices are bad.
void PooledLookup::runOnCpu(const CpuCall& on) const {
  pooled::run(*this, HostSteps(on), [&](const TensorView& sums, Finding* finding) {
    try {
      bagsInto(sums, on.topology).poolOnCpu();
    } catch (const BadIndexError& error) {
      *finding = {1, error.badIndex};
      std::fill_n(static_cast<float*>(sums.data), sums.sizes[0] * sums.sizes[1],
                  std::numeric_limits<float>::quiet_NaN());
    }
  });
}

}  // namespace car
