// torch.ops.mylib.car_jagged_alltoall, car_pooled_alltoall and car_pooled_lookup.

#include <algorithm>
#include <array>

#include "arguments.h"
#include "definitions.h"
#include "interrupts.h"
#include "kernel.h"
#include "target.h"

namespace mylib {
namespace {

// The library refuses bad lists later, so for those these methods may return any size.
struct PlacementLists {
  PlacementLists(StableIValue batchSizes, StableIValue shardOwners, StableIValue shardFeatures)
      : batches(unboxList<int64_t>(batchSizes)),
        owners(unboxList<int64_t>(shardOwners)),
        features(unboxSizes(shardFeatures)) {}

  car::ShardPlacement view() const { return {batches, owners, features}; }

  int64_t batchOf(int rank) const { return rank < std::ssize(batches) ? sane(batches[rank]) : 0; }

  int64_t samples() const {
    int64_t sum = 0;
    for (const int64_t batch : batches) {
      sum += sane(batch);
    }
    return sane(sum);
  }

  int64_t widthOf(int rank, const Sizes& dims) const {
    int64_t sum = 0;
    for (size_t shard = 0; shard < std::min(owners.size(), dims.size()); ++shard) {
      sum += owners[shard] == rank ? sane(dims[shard]) : 0;
    }
    return sum;
  }

  static int64_t sane(int64_t size) { return size < 0 || size > INT32_MAX ? 0 : size; }

  Sizes batches;
  Sizes owners;
  Sizes features;
};

int64_t checkedSize(std::optional<int64_t> asked, int64_t size,
                    const char* argument = "output_size") {
  if (asked.value_or(size) != size) {
    throw std::invalid_argument(std::string(argument) + " is " + std::to_string(asked.value_or(0)) +
                                ", and this rank's is " + std::to_string(size));
  }
  return size;
}

void jaggedAllToAll(StableIValue* stack) {
  const Tensor lengths(stack[0]);
  const Tensor indices(stack[1]);
  const std::optional<Tensor> weights = Tensor::optional(stack[2]);
  const PlacementLists lists(stack[3], stack[4], stack[7]);
  const Sizes tableRows = unboxList<int64_t>(stack[5]);
  const int64_t capacity = unboxInteger(stack[6]);
  const Sizes rowOffsets = unboxSizes(stack[8]);
  const Sizes rowCounts = unboxSizes(stack[9]);
  const auto asked = unboxOptional(stack[11], unboxInteger);
  const Target target(Text(stack[12]), indices);
  car::JaggedInput input;
  std::array made = target.prepare([&] {
    input = {lengths.view("lengths", target.device), indices.view("indices", target.device),
             viewOf(weights, "weights", target.device), torch::stable::detail::to<bool>(stack[10])};
    if (capacity != PlacementLists::sane(capacity)) {
      throw std::invalid_argument("capacity must be 0 or more, and less than 2^31 - 1");
    }
    const int64_t shards = std::ranges::count(lists.owners, target.communicator->rank());
    const int64_t offsets = checkedSize(asked, (shards * lists.samples()) + 1, "num_offsets");
    return std::array{indices.empty({&offsets, 1}, indices.dtype()),
                      indices.empty({&capacity, 1}, indices.dtype()),
                      indices.empty(std::array{weights ? capacity : 0},
                                    weights ? weights->dtype() : aoti_torch_dtype_float32())};
  });
  const auto written = [&](int place) {
    return made.at(place).mutableView("output", target.device);
  };
  const car::JaggedOutput output{written(0), written(1),
                                 weights ? std::optional(written(2)) : std::nullopt};
  untilInterrupted([&] {
    target.communicator->jaggedAllToAll(input, lists.view(), {tableRows, rowOffsets, rowCounts},
                                        output, target.stream);
  });
  for (size_t place = 0; place < made.size(); ++place) {
    stack[place] = std::move(made.at(place)).box();
  }
}

void pooledAllToAll(StableIValue* stack) {
  const Tensor input(stack[0]);
  const PlacementLists lists(stack[1], stack[2], stack[4]);
  const Sizes dims = unboxList<int64_t>(stack[3]);
  const Sizes columnOffsets = unboxSizes(stack[5]);
  const Text codec(stack[6]);
  const Text gradCodec(stack[7]);
  const auto asked = unboxOptional(stack[9], unboxInteger);
  const Target target(Text(stack[10]), input);
  const car::ShardColumns columns{dims, columnOffsets};
  car::PooledOptions options;
  car::TensorView from;
  Tensor output = target.prepare([&] {
    from = input.view("input", target.device);
    options = {parseCodec(codec.view()), torch::stable::detail::to<bool>(stack[8])};
    parse(gradCodec.view(), "grad_codec", car::Codec::kLossless);
    const int rank = target.communicator->rank();
    const int64_t width = car::pooledWidth(lists.view(), columns);
    return input.empty(
        options.reverse ? std::array{lists.samples(), checkedSize(asked, lists.widthOf(rank, dims))}
                        : std::array{checkedSize(asked, lists.batchOf(rank)), width},
        input.dtype());
  });
  const car::TensorView to = output.mutableView("output", target.device);
  untilInterrupted([&] {
    target.communicator->pooledAllToAll(from, lists.view(), columns, to, options, target.stream);
  });
  stack[0] = std::move(output).box();
}

void pooledLookup(StableIValue* stack) {
  const auto tensors = unboxList<Tensor>(stack[0]);
  const Tensor indices(stack[1]);
  const Tensor offsets(stack[2]);
  const PlacementLists lists(stack[3], stack[4], stack[8]);
  const Sizes dims = unboxList<int64_t>(stack[5]);
  const std::optional<Tensor> weights = Tensor::optional(stack[6]);
  const std::optional<Tensor> lengths = Tensor::optional(stack[7]);
  const Sizes columnOffsets = unboxSizes(stack[9]);
  const auto modeNames = unboxOptional(stack[10], unboxList<Text>);
  const auto formats = unboxOptional(stack[11], unboxList<Text>);
  const auto dtype = unboxDType(stack[12]);
  const Text codec(stack[13]);
  const auto asked = unboxOptional(stack[14], unboxInteger);
  const Target target(Text(stack[15]), indices);
  const car::ShardColumns columns{dims, columnOffsets};
  std::vector<car::Shard> shards;
  std::vector<car::BagMode> modes;
  car::PooledLookupOptions options;
  std::array<car::TensorView, 3> views;
  Tensor output = target.prepare([&] {
    if (formats && formats->size() != tensors.size()) {
      throw std::invalid_argument("formats needs an entry for each of this rank's shards");
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::string_view format = formats ? (*formats)[i].view() : "dense";
      shards.push_back(
          tensors[i].asShard(parse(format, "formats", car::TableFormat::kTbe2), target.device));
    }
    for (size_t i = 0; modeNames && i < modeNames->size(); ++i) {
      modes.push_back(parse((*modeNames)[i].view(), "modes", car::BagMode::kMean));
    }
    options = {viewOf(weights, "per_sample_weights", target.device), modes,
               viewOf(lengths, "lengths", target.device), parseCodec(codec.view())};
    const std::array shape{checkedSize(asked, lists.batchOf(target.communicator->rank())),
                           car::pooledWidth(lists.view(), columns)};
    Tensor made = indices.empty(shape, dtype.value_or(aoti_torch_dtype_float32()));
    views = {indices.view("indices", target.device), offsets.view("offsets", target.device),
             made.mutableView("out_dtype", target.device)};
    return made;
  });
  untilInterrupted([&] {
    target.communicator->pooledLookup(shards, views[0], views[1], lists.view(), columns, views[2],
                                      options, target.stream);
  });
  stack[0] = std::move(output).box();
}

constexpr std::array<Definition, 3> kDefinitions{{
    {"jagged_alltoall",
     "Tensor lengths, Tensor indices, Tensor? weights, SymInt[] batch_sizes, int[] owners, "
     "SymInt[] num_rows, SymInt capacity, *, int[]? features=None, SymInt[]? row_offsets=None, "
     "SymInt[]? row_counts=None, bool padded=False, SymInt? num_offsets=None",
     "(Tensor offsets, Tensor indices_out, Tensor weights_out)", kernel<jaggedAllToAll>},
    {"pooled_alltoall",
     "Tensor input, SymInt[] batch_sizes, int[] owners, int[] dims, *, int[]? features=None, "
     "int[]? column_offsets=None, str codec=\"none\", str grad_codec=\"none\", "
     "bool reverse=False, SymInt? output_size=None",
     "Tensor", kernel<pooledAllToAll>},
    {"pooled_lookup",
     "Tensor[] shards, Tensor indices, Tensor offsets, SymInt[] batch_sizes, int[] owners, "
     "int[] dims, Tensor? per_sample_weights=None, Tensor? lengths=None, *, int[]? features=None, "
     "int[]? column_offsets=None, str[]? modes=None, str[]? formats=None, "
     "ScalarType? out_dtype=None, str codec=\"none\", SymInt? output_size=None",
     "Tensor", kernel<pooledLookup>},
}};

}  // namespace

MYLIB_REGISTER_COLLECTIVES(kDefinitions)

}  // namespace mylib
