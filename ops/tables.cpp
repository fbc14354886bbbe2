// torch.ops.mylib.car_embedding, car_embedding_bag, car_embedding_bags and car_sparse_allreduce.

#include <string>

#include "arguments.h"
#include "definitions.h"
#include "interrupts.h"
#include "kernel.h"
#include "target.h"

namespace mylib {
namespace {

struct TableArguments {
  const Tensor& shard;
  std::string_view format;
  int64_t rowOffset;
  int64_t rows;
  std::optional<int64_t> dim;

  car::Shard convert(car::Device device) const {
    car::Shard result = shard.asShard(parse(format, "format", car::TableFormat::kTbe2), device);
    result.rowOffset = rowOffset;
    result.tableRows = rows;
    result.embeddingDim = dim;
    return result;
  }
};

car::OutOfRange parseOutOfRange(const Text& text) {
  return parse(text.view(), "out_of_range", car::OutOfRange::kZero);
}

// The default dtype is that of the shards if they are dense and agree, and otherwise float32.
int32_t outputType(std::optional<int32_t> asked, std::span<const TableArguments> tables) {
  const int32_t first = tables[0].shard.dtype();
  const bool common =
      first != aoti_torch_dtype_uint8() &&
      std::ranges::all_of(tables, [&](const auto& table) { return table.shard.dtype() == first; });
  return asked.value_or(common ? first : aoti_torch_dtype_float32());
}

void embedding(StableIValue* stack) {
  const Tensor shard(stack[0]);
  const Tensor indices(stack[1]);
  const Text format(stack[4]);
  const TableArguments table{shard, format.view(), unboxInteger(stack[2]), unboxInteger(stack[3]),
                             unboxOptional(stack[5], unboxInteger)};
  const auto dtype = unboxDType(stack[6]);
  const Text outOfRange(stack[7]);
  const Target target(Text(stack[8]), shard);

  car::Shard rows;
  car::TensorView from;
  car::TensorView to;
  car::OutOfRange onBadIndex{};
  Tensor output = target.prepare([&] {
    rows = table.convert(target.device);
    from = indices.view("indices", target.device);
    onBadIndex = parseOutOfRange(outOfRange);
    std::vector shape(from.sizes.begin(), from.sizes.end());
    shape.push_back(car::embeddingDim(rows));
    Tensor made = shard.empty(shape, outputType(dtype, {&table, 1}));
    to = made.mutableView("out_dtype", target.device);
    return made;
  });
  untilInterrupted(
      [&] { target.communicator->embedding(rows, from, to, onBadIndex, target.stream); });
  stack[0] = std::move(output).box();
}

// The arguments that the two bag operators share.
struct BagArguments {
  Tensor indices;
  Tensor offsets;
  std::optional<Tensor> weights;
  Text mode;
  std::optional<int32_t> dtype;
  Text outOfRange;
  Text codec;
  bool includeLastOffset = true;
  std::optional<int64_t> padding{};
  std::optional<int64_t> scatterWorldSize{};

  car::BagOptions options(const Target& target) const {
    if (const int actual = target.communicator->worldSize();
        scatterWorldSize.value_or(actual) != actual) {
      throw std::invalid_argument("scatter_world_size must be the group's size, " +
                                  std::to_string(actual));
    }
    return {
        parse(mode.view(), "mode", car::BagMode::kMean),
        includeLastOffset,
        padding,
        weights ? std::optional(weights->view("per_sample_weights", target.device)) : std::nullopt,
        parseOutOfRange(outOfRange),
        parseCodec(codec.view()),
        scatterWorldSize.has_value()};
  }

  Tensor run(std::span<const TableArguments> tables, const Target& target) const {
    std::vector<car::Shard> shards;
    car::TensorView from;
    car::TensorView starts;
    car::TensorView to;
    car::BagOptions chosen;
    Tensor output = target.prepare([&] {
      if (tables.empty()) {
        throw std::invalid_argument("shards is empty; pass at least one table");
      }
      chosen = options(target);
      from = indices.view("indices", target.device);
      starts = offsets.view("offsets", target.device);
      int64_t width = 0;
      for (const TableArguments& table : tables) {
        try {
          width += car::embeddingDim(shards.emplace_back(table.convert(target.device)));
        } catch (const std::invalid_argument& error) {
          const std::string which = "table " + std::to_string(&table - tables.data()) + ": ";
          throw std::invalid_argument((tables.size() > 1 ? which : "") + error.what());
        }
      }
      // The communicator refuses offsets that fit no batch.
      const int64_t bags = starts.sizes.empty() ? 0 : starts.sizes[0] - (includeLastOffset ? 1 : 0);
      const int64_t batch = std::max<int64_t>(bags, 0) / std::ssize(tables);
      Tensor made = indices.empty(std::array{batch / scatterWorldSize.value_or(1), width},
                                  outputType(dtype, tables));
      to = made.mutableView("out_dtype", target.device);
      return made;
    });
    untilInterrupted([&] {
      target.communicator->embeddingBags(shards, from, starts, to, chosen, target.stream);
    });
    return output;
  }
};

void embeddingBag(StableIValue* stack) {
  const Tensor shard(stack[0]);
  const Text format(stack[9]);
  const TableArguments table{shard, format.view(), unboxInteger(stack[3]), unboxInteger(stack[4]),
                             unboxOptional(stack[10], unboxInteger)};
  const BagArguments bags{.indices = Tensor(stack[1]),
                          .offsets = Tensor(stack[2]),
                          .weights = Tensor::optional(stack[5]),
                          .mode = Text(stack[6]),
                          .dtype = unboxDType(stack[11]),
                          .outOfRange = Text(stack[12]),
                          .codec = Text(stack[13]),
                          .includeLastOffset = torch::stable::detail::to<bool>(stack[7]),
                          .padding = unboxOptional(stack[8], unboxInteger)};
  stack[0] = bags.run({&table, 1}, Target(Text(stack[14]), shard)).box();
}

void embeddingBags(StableIValue* stack) {
  const auto shards = unboxList<Tensor>(stack[0]);
  const auto rowOffsets = unboxList<int64_t>(stack[3]);
  const auto rows = unboxList<int64_t>(stack[4]);
  const auto formats = unboxOptional(stack[7], unboxList<Text>);
  const auto dims = unboxOptional(stack[8], unboxList<int64_t>);
  const BagArguments bags{.indices = Tensor(stack[1]),
                          .offsets = Tensor(stack[2]),
                          .weights = Tensor::optional(stack[5]),
                          .mode = Text(stack[6]),
                          .dtype = unboxDType(stack[9]),
                          .outOfRange = Text(stack[10]),
                          .codec = Text(stack[11]),
                          .scatterWorldSize = unboxOptional(stack[12], unboxInteger)};
  const Target target(Text(stack[14]), bags.indices);
  std::vector<TableArguments> tables;
  target.prepare([&] {
    const size_t count = shards.size();
    if (rowOffsets.size() != count || rows.size() != count ||
        (formats && formats->size() != count) || (dims && dims->size() != count)) {
      throw std::invalid_argument(
          "row_offsets, num_rows, formats and embedding_dims need an entry for each of the " +
          std::to_string(count) + " shards");
    }
    for (size_t i = 0; i < count; ++i) {
      tables.push_back({shards[i], formats ? (*formats)[i].view() : "dense", rowOffsets[i], rows[i],
                        dims ? std::optional((*dims)[i]) : std::nullopt});
    }
  });
  stack[0] = bags.run(tables, target).box();
}

void sparseAllreduce(StableIValue* stack) {
  const Tensor indices(stack[0]);
  const Tensor values(stack[1]);
  const Text op(stack[3]);
  const Text codec(stack[4]);
  const Target target(Text(stack[5]), values);

  car::TensorView which;
  car::TensorView rows;
  const car::SparseOptions options = target.prepare([&] {
    which = indices.view("indices", target.device);
    rows = values.view("values", target.device);
    return car::SparseOptions{parseOp(op.view()), parseCodec(codec.view())};
  });
  std::vector<Tensor> outputs;
  const auto allocate = [&](int64_t count) {
    std::vector shape(rows.sizes.begin(), rows.sizes.end());
    shape[0] = count;
    outputs.push_back(values.empty({&count, 1}, aoti_torch_dtype_int64()));
    outputs.push_back(values.empty(shape, values.dtype()));
    return car::SparseOutput{
        static_cast<int64_t*>(outputs[0].mutableView("output", target.device).data),
        outputs[1].mutableView("output", target.device).data};
  };
  untilInterrupted([&] {
    target.communicator->sparseAllreduce(which, rows, unboxInteger(stack[2]), allocate, options,
                                         target.stream);
  });
  // An interrupted call still returns, and Python raises afterwards.
  if (outputs.empty()) {
    allocate(0);
  }
  stack[0] = std::move(outputs[0]).box();
  stack[1] = std::move(outputs[1]).box();
}

constexpr std::array<Definition, 4> kDefinitions{{
    {"embedding",
     "Tensor shard, Tensor indices, SymInt row_offset, SymInt num_rows, *, str format=\"dense\", "
     "int? embedding_dim=None, ScalarType? out_dtype=None, str out_of_range=\"error\"",
     "Tensor", kernel<embedding>},
    {"embedding_bag",
     "Tensor shard, Tensor indices, Tensor offsets, SymInt row_offset, SymInt num_rows, "
     "Tensor? per_sample_weights=None, *, str mode=\"sum\", bool include_last_offset=False, "
     "int? padding_idx=None, str format=\"dense\", int? embedding_dim=None, "
     "ScalarType? out_dtype=None, str out_of_range=\"error\", str codec=\"none\"",
     "Tensor", kernel<embeddingBag>},
    {"embedding_bags",
     "Tensor[] shards, Tensor indices, Tensor offsets, SymInt[] row_offsets, SymInt[] num_rows, "
     "Tensor? per_sample_weights=None, *, str mode=\"sum\", str[]? formats=None, "
     "int[]? embedding_dims=None, ScalarType? out_dtype=None, str out_of_range=\"error\", "
     "str codec=\"none\", int? scatter_world_size=None, bool sparse=False",
     "Tensor", kernel<embeddingBags>},
    {"sparse_allreduce",
     R"(Tensor indices, Tensor values, SymInt num_rows, *, str op="sum", str codec="none")",
     "(Tensor indices_out, Tensor values_out)", kernel<sparseAllreduce>},
}};

}  // namespace

MYLIB_REGISTER_COLLECTIVES(kDefinitions)

}  // namespace mylib
