#include "workload.h"

#include <cstring>
#include <numeric>

#include "format/element.h"
#include "format/text.h"

namespace car::test {
namespace {

// These are enough elements for several blocks, and few enough to be pushed.
constexpr int64_t kRows = 64;
constexpr int64_t kColumns = 256;
constexpr int64_t kCount = kRows * kColumns;
constexpr size_t kBytes = kCount * sizeof(float);
constexpr std::array kShape{kRows, kColumns};

template <class T>
constexpr DType kDType = std::is_same_v<T, float> ? DType::kFloat32 : DType::kInt32;

std::vector<uint16_t> inBFloat16(const std::vector<float>& values) {
  std::vector<uint16_t> bits(values.size());
  std::ranges::transform(values, bits.begin(),
                         [](float value) { return narrow<BFloat16>(value).bits; });
  return bits;
}

}  // namespace

std::string_view name(Work work) {
  constexpr std::array kNames{
      "Push",       "RollCall",       "PushTwoShot", "OneShot", "InPlaceOneShot",
      "TwoShot",    "InPlaceTwoShot", "Streamed",    "Staged",  "Lossless",
      "PushLookup", "FlaggedLookup",  "Bags",        "Norm",    "ShortNorm",
      "Experts",    "Tiles",          "SkinnyGemm",  "Sparse",  "ScatterAndGather",
      "PushMoves",  "StreamedMoves",  "Pooled",      "Batches", "Ring"};
  return kNames.at(static_cast<size_t>(work));
}

Workload::Workload(Rank& rank, const Options& options)
    : rank_(rank),
      communicator_(rank.connect(options)),
      plain_(rank.allocate(kBytes)),
      reachable_(communicator_->allocate(kBytes)),
      output_(rank.allocate(rank.worldSize * kBytes)),
      sparseIndices_(rank.allocate(rank.worldSize * kRows * sizeof(int64_t))) {
  std::vector<int64_t> numbers(rank.worldSize * kRows);
  std::iota(numbers.begin(), numbers.end(), 0);
  counting_ = rank.upload(numbers);
}

// Returns the sum of the inputs of some ranks. It is small, so that the bf16 codec keeps it exact.
template <class T>
std::vector<T> Workload::valuesOf(int begin, int end) const {
  std::vector<T> values(kCount);
  for (int rank = begin; rank < end; ++rank) {
    for (int i = 0; i < kCount; ++i) {
      values[i] += static_cast<T>(((i * (rank + 2)) + (turn_ * 5) + rank) % 31);
    }
  }
  return values;
}

template <class T>
std::string Workload::compare(const std::shared_ptr<void>& output,
                              const std::vector<T>& expected) const {
  communicator_->check();
  return rank_.download<T>(output, expected.size()) == expected
             ? ""
             : concat("a wrong result on rank ", rank_.index, " in turn ", turn_);
}

template <class T>
std::string Workload::sum(const std::shared_ptr<void>& input, const AllreduceOptions& options) {
  rank_.copy(input.get(), valuesOf<T>(rank_.index, rank_.index + 1).data(), kBytes);
  communicator_->allreduce({input.get(), kDType<T>, kShape}, {output_.get(), kDType<T>, kShape},
                           options);
  return compare(valuesOf<T>(0, rank_.worldSize));
}

// Each call is tiny, and starts while the one before it is running.
std::string Workload::sumInAChain() {
  static constexpr std::array<int64_t, 1> kPart{kCount / 4};
  rank_.copy(plain_.get(), valuesOf<float>(rank_.index, rank_.index + 1).data(), kBytes);
  for (int64_t first = 0; first < kCount; first += kPart[0]) {
    const auto partOf = [&](const std::shared_ptr<void>& data) {
      return TensorView{static_cast<float*>(data.get()) + first, DType::kFloat32, kPart};
    };
    communicator_->allreduce(partOf(plain_), partOf(output_), {.algorithm = Algorithm::kOneShot});
  }
  return compare(valuesOf<float>(0, rank_.worldSize));
}

// Each GEMM pushes its product, and starts while the call before is running. Its weight is the
// identity.
std::string Workload::multiplyInAChain() {
  static constexpr std::array kPart{kRows / 4, kColumns};
  const auto bitsOf = [&](int begin, int end) { return inBFloat16(valuesOf<float>(begin, end)); };
  const auto matrixAt = [](const void* data, int64_t rows) {
    return Matrix{data, DType::kBFloat16, false, rows, kColumns, kColumns};
  };
  std::vector<uint16_t> identity(kColumns * kColumns);
  for (int64_t i = 0; i < kColumns; ++i) {
    identity[i * (kColumns + 1)] = narrow<BFloat16>(1.0F).bits;
  }
  const auto weight = rank_.upload(identity);
  const auto copy = [](const Matrix& input, const Matrix& /*weight*/, const TensorView& product) {
    std::memcpy(product.data, input.data, input.rows * kColumns * sizeof(uint16_t));
  };
  rank_.copy(plain_.get(), bitsOf(rank_.index, rank_.index + 1).data(), kBytes / 2);
  for (int64_t first = 0; first < kCount; first += kCount / 4) {
    communicator_->linear(matrixAt(static_cast<uint16_t*>(plain_.get()) + first, kPart[0]),
                          matrixAt(weight.get(), kColumns),
                          {static_cast<uint16_t*>(output_.get()) + first, DType::kBFloat16, kPart},
                          {.cpuGemm = copy, .constantWeight = true});
  }
  return compare(bitsOf(0, rank_.worldSize));
}

// Some places are scaled far down, so that their blocks stay raw.
std::string Workload::sumWithoutLoss() {
  const auto bitsOf = [&](int begin, int end) {
    std::vector<uint16_t> bits;
    for (const float value : valuesOf<float>(begin, end)) {
      const bool isTiny = (bits.size() + turn_) % 101 == 0;
      bits.push_back(narrow<BFloat16>(isTiny ? value * 0x1p-40F : value).bits);
    }
    return bits;
  };
  rank_.copy(plain_.get(), bitsOf(rank_.index, rank_.index + 1).data(), kBytes / 2);
  communicator_->allreduce({plain_.get(), DType::kBFloat16, kShape},
                           {output_.get(), DType::kBFloat16, kShape},
                           {.algorithm = Algorithm::kTwoShot, .codec = Codec::kLossless});
  return compare(bitsOf(0, rank_.worldSize));
}

// Rank 0 has all rows, so no wait for data holds it back.
template <class T>
std::string Workload::lookUp(bool inBags) {
  const std::vector<T> table = valuesOf<T>(0, 1);
  rank_.copy(plain_.get(), table.data(), kBytes);
  const Shard shard{.data = plain_.get(),
                    .dtype = kDType<T>,
                    .rows = rank_.index == 0 ? kRows : 0,
                    .columns = kColumns,
                    .rowStride = kColumns,
                    .tableRows = kRows};
  const TensorView indices{counting_.get(), DType::kInt64, {&kRows, 1}};
  const TensorView output{output_.get(), kDType<T>, kShape};
  if (inBags) {
    communicator_->embeddingBags({&shard, 1}, indices, indices, output);
  } else {
    communicator_->embedding(shard, indices, output);
  }
  return compare(table);
}

// A row takes several blocks. The residual makes its elements a power of two, whose norm is exact.
std::string Workload::normalize(int64_t rows) {
  const std::array shape{rows, kCount / rows};
  const auto whole = [&](const std::shared_ptr<void>& data) {
    return TensorView{data.get(), DType::kFloat32, shape};
  };
  std::vector<float> values = valuesOf<float>(0, rank_.worldSize);
  std::vector<float> sums(kCount);
  for (int i = 0; i < kCount; ++i) {
    sums[i] = static_cast<float>(1 << ((turn_ + (i / shape[1])) % 7));
    values[i] = sums[i] - values[i];
  }
  const auto residual = rank_.upload(values);
  const auto weight = rank_.upload(std::vector(shape[1], 3.0F));
  const auto normed = rank_.allocate(kBytes);
  rank_.copy(plain_.get(), valuesOf<float>(rank_.index, rank_.index + 1).data(), kBytes);
  communicator_->allreduceRmsNorm(
      whole(plain_), {weight.get(), DType::kFloat32, std::span(shape).last(1)}, whole(normed),
      whole(output_), {.residual = whole(residual), .eps = 0});
  return compare(sums) + compare(normed, std::vector(kCount, 3.0F));
}

// An allreduce writes the routing just before the experts' kernel, which may have guessed it by
// then. The residual makes all sums of the experts 4, and a second norm quantizes their total.
std::string Workload::combineAndQuantize() {
  static constexpr std::array<int64_t, 2> kTokens{4, kCount / 4};
  static constexpr std::array<int64_t, 2> kChoices{4, 1};
  const auto whole = [](const std::shared_ptr<void>& data) {
    return TensorView{data.get(), DType::kBFloat16, kTokens};
  };
  std::vector<float> totals = valuesOf<float>(0, rank_.worldSize);
  std::vector<int32_t> routing(4);
  std::iota(routing.begin(), routing.end(), 0);
  const auto rows = rank_.upload(routing);
  std::ranges::rotate(routing, routing.begin() + (turn_ % 4));
  std::ranges::rotate(totals, totals.begin() + (turn_ % 4 * kTokens[1]));
  std::ranges::transform(totals, totals.begin(), [](float total) { return 4 - total; });
  const auto part = rank_.upload(rank_.index == 0 ? routing : std::vector(4, 0));
  const auto outputs = rank_.upload(inBFloat16(valuesOf<float>(rank_.index, rank_.index + 1)));
  const auto weights = rank_.upload(std::vector(4, 1.0F));
  const auto residual = rank_.upload(inBFloat16(totals));
  const auto gains = rank_.upload(inBFloat16(std::vector(kTokens[1], 3.0F)));
  const auto normed = rank_.allocate(kBytes);
  const auto codes = rank_.allocate(kCount / 2);
  const auto scales = rank_.allocate(kCount / 32);
  const TensorView chosen{rows.get(), DType::kInt32, kChoices};
  const TensorView gain{gains.get(), DType::kBFloat16, std::span(kTokens).last(1)};
  communicator_->allreduce({part.get(), DType::kInt32, kChoices}, chosen);
  communicator_->moeAllreduceRmsNorm(
      {whole(outputs), chosen, {weights.get(), DType::kFloat32, kChoices}}, gain, whole(normed),
      whole(output_), {.residual = whole(residual), .eps = 0});
  communicator_->allreduceRmsNormQuant(
      whole(output_), gain,
      {.format = BlockFormat::kMxFp4,
       .codes = {static_cast<uint8_t*>(codes.get()), kCount / 2},
       .scales = {static_cast<uint8_t*>(scales.get()), kCount / 32}},
      whole(plain_), {.eps = 1e-6});
  const auto total = static_cast<float>(4 * rank_.worldSize);
  // 3 is the code 6 times the scale 2^-1.
  return compare(normed, inBFloat16(std::vector(kCount, 3.0F))) +
         compare(plain_, inBFloat16(std::vector(kCount, total))) +
         compare(codes, std::vector<uint8_t>(kCount / 2, 0x77)) +
         compare(scales, std::vector<uint8_t>(kCount / 32, 126));
}

// On a GPU the third tile takes the place of the first.
std::string Workload::multiply() {
  const std::array<int64_t, 2> shape{rank_.onGpu() ? 2100 : 3, 2048};
  const auto productOf = [&](const std::vector<float>& column) {
    std::vector<float> product;
    for (int64_t row = 0; row < shape[0]; ++row) {
      product.insert(product.end(), shape[1], 2 * column[row]);
    }
    return product;
  };
  const std::vector<float> own = valuesOf<float>(rank_.index, rank_.index + 1);
  const size_t bytes = shape[0] * shape[1] * sizeof(float);
  const auto weight = rank_.upload(std::vector(shape[1], 2.0F));
  const auto output = rank_.allocate(bytes);
  rank_.copy(plain_.get(), own.data(), kBytes);
  communicator_->linear({.data = plain_.get(), .rows = shape[0], .columns = 1, .rowStride = 1},
                        {.data = weight.get(), .rows = shape[1], .columns = 1, .rowStride = 1},
                        {output.get(), DType::kFloat32, shape}, {.multiplyOnCpu = [&] {
                          rank_.copy(output.get(), productOf(own).data(), bytes);
                        }});
  return compare(output, productOf(valuesOf<float>(0, rank_.worldSize)));
}

// Each rank has rows of its own.
std::string Workload::sumRows() {
  std::vector<float> all;
  for (int rank = 0; rank < rank_.worldSize; ++rank) {
    std::ranges::copy(valuesOf<float>(rank, rank + 1), std::back_inserter(all));
  }
  rank_.copy(plain_.get(), &all[rank_.index * kCount], kBytes);
  const TensorView indices{
      static_cast<int64_t*>(counting_.get()) + (rank_.index * kRows), DType::kInt64, {&kRows, 1}};
  const int64_t rows = rank_.worldSize * kRows;
  communicator_->sparseAllreduce(
      indices, {plain_.get(), DType::kFloat32, kShape}, rows, [&](int64_t found) {
        if (found != rows) {
          throw Error(concat("the result has ", found, " rows"));
        }
        return SparseOutput{static_cast<int64_t*>(sparseIndices_.get()), output_.get()};
      });
  return compare(all);
}

// The tensor is split by columns, and the last rank has most of them.
std::string Workload::scatterAndGather() {
  std::vector<int64_t> splits(rank_.worldSize, 3);
  splits.back() = kColumns - (3 * (rank_.worldSize - 1));
  const std::array shape{kRows, splits[rank_.index]};
  const auto memory = rank_.allocate(shape[0] * shape[1] * sizeof(float));
  const TensorView part{memory.get(), DType::kFloat32, shape};
  rank_.copy(plain_.get(), valuesOf<float>(rank_.index, rank_.index + 1).data(), kBytes);
  communicator_->reduceScatter({plain_.get(), DType::kFloat32, kShape}, part,
                               {.dim = 1, .splits = splits, .codec = Codec::kBFloat16});
  communicator_->allGather(part, {output_.get(), DType::kFloat32, kShape},
                           {.dim = -1, .splits = splits});
  return compare(valuesOf<float>(0, rank_.worldSize));
}

std::string Workload::swapParts() {
  const std::array<int64_t, 2> shape{rank_.worldSize, kCount / rank_.worldSize};
  std::vector<float> expected;
  for (int rank = 0; rank < rank_.worldSize; ++rank) {
    const std::vector<float> theirs = valuesOf<float>(rank, rank + 1);
    std::copy_n(&theirs[rank_.index * shape[1]], shape[1], std::back_inserter(expected));
  }
  rank_.copy(plain_.get(), valuesOf<float>(rank_.index, rank_.index + 1).data(), kBytes);
  communicator_->allToAll({plain_.get(), DType::kFloat32, shape},
                          {output_.get(), DType::kFloat32, shape});
  return compare(expected);
}

// The parts to and from rank 1 are streamed, and all others are pushed.
std::string Workload::swapUnevenParts() {
  std::vector<int64_t> splits;
  std::vector<int32_t> sent;
  std::vector<int32_t> expected;
  for (int peer = 0; peer < rank_.worldSize; ++peer) {
    splits.push_back((peer == 1) != (rank_.index == 1) ? 6 * kCount : kColumns);
    const auto append = [&](std::vector<int32_t>& parts, int from, int to) {
      parts.resize(parts.size() + splits.back());
      std::iota(parts.end() - splits.back(), parts.end(), (turn_ * 100) + (from * 10) + to);
    };
    append(sent, rank_.index, peer);
    append(expected, peer, rank_.index);
  }
  const std::array shape{std::ssize(sent)};
  const auto input = rank_.upload(sent);
  const auto output = rank_.allocate(sent.size() * sizeof(int32_t));
  communicator_->allToAll({input.get(), DType::kInt32, shape}, {output.get(), DType::kInt32, shape},
                          {.outputSplits = splits, .inputSplits = splits});
  return compare(output, expected);
}

// Each rank has one sample and one table.
std::string Workload::sendSums() {
  const int64_t dim = kCount / rank_.worldSize / kColumns * kColumns;
  const std::vector<int64_t> batches(rank_.worldSize, 1);
  const std::vector<int64_t> dims(rank_.worldSize, dim);
  std::vector<int64_t> owners(rank_.worldSize);
  std::iota(owners.rbegin(), owners.rend(), 0);
  std::vector<float> expected;
  for (int owner = rank_.worldSize - 1; owner >= 0; --owner) {
    const std::vector<float> theirs = valuesOf<float>(owner, owner + 1);
    std::copy_n(&theirs[rank_.index * dim], dim, std::back_inserter(expected));
  }
  const std::array<int64_t, 2> owned{rank_.worldSize, dim};
  const std::array<int64_t, 2> result{1, rank_.worldSize * dim};
  rank_.copy(plain_.get(), valuesOf<float>(rank_.index, rank_.index + 1).data(), kBytes);
  communicator_->pooledAllToAll({plain_.get(), DType::kFloat32, owned}, {batches, owners}, {dims},
                                {output_.get(), DType::kFloat32, result},
                                {.codec = Codec::kBFloat16});
  return compare(expected);
}

// Each rank has one table, and looks each row of every table up once, in an order that rotates.
std::string Workload::sendBagsAndLookUp() {
  const std::vector<int64_t> rows(rank_.worldSize, kRows);
  const std::vector<int64_t> dims(rank_.worldSize, kColumns);
  std::vector<int64_t> owners(rank_.worldSize);
  std::iota(owners.begin(), owners.end(), 0);
  const std::array<int64_t, 2> shape{kRows, rank_.worldSize * kColumns};
  std::vector<int64_t> chosen;
  std::vector<float> expected(rank_.worldSize * kCount);
  for (int owner = 0; owner < rank_.worldSize; ++owner) {
    const std::vector<float> table = valuesOf<float>(owner, owner + 1);
    for (int64_t sample = 0; sample < kRows; ++sample) {
      chosen.push_back((sample + turn_ + rank_.index) % kRows);
      std::copy_n(&table[chosen.back() * kColumns], kColumns,
                  &expected[(sample * shape[1]) + (owner * kColumns)]);
    }
  }
  const std::array sizes{std::ssize(chosen), std::ssize(chosen) + 1};
  const std::array lists{rank_.upload(std::vector<int64_t>(sizes[0], 1)), rank_.upload(chosen),
                         rank_.upload(chosen), rank_.upload(std::vector<int64_t>(sizes[1]))};
  const auto list = [&](size_t number) {
    return TensorView{lists.at(number).get(), DType::kInt64, {&sizes.at(number / 3), 1}};
  };
  rank_.copy(plain_.get(), valuesOf<float>(rank_.index, rank_.index + 1).data(), kBytes);
  const Shard shard{
      .data = plain_.get(), .rows = kRows, .columns = kColumns, .rowStride = kColumns};
  communicator_->jaggedAllToAll({list(0), list(1)}, {rows, owners}, {rows}, {list(3), list(2)});
  communicator_->pooledLookup({&shard, 1}, list(2), list(3), {rows, owners}, {dims},
                              {output_.get(), DType::kFloat32, shape});
  return compare(expected);
}

// Passes a message round a ring. The message is longer than a channel holds.
std::string Workload::passOn() {
  static constexpr int64_t kLong = 7 * kCount;
  const auto counted = [&](int rank) {
    std::vector<int32_t> values(kLong);
    std::iota(values.begin(), values.end(), (turn_ * rank_.worldSize) + rank);
    return values;
  };
  const int before = (rank_.index + rank_.worldSize - 1) % rank_.worldSize;
  const auto input = rank_.upload(counted(rank_.index));
  const auto output = rank_.allocate(kLong * sizeof(int32_t));
  communicator_->sendRecv({input.get(), DType::kInt32, {&kLong, 1}},
                          (rank_.index + 1) % rank_.worldSize,
                          {output.get(), DType::kInt32, {&kLong, 1}}, before);
  return compare(output, counted(before));
}

std::string Workload::run(Work work) {
  constexpr AllreduceOptions kOne{.algorithm = Algorithm::kOneShot};
  constexpr AllreduceOptions kTwo{.algorithm = Algorithm::kTwoShot};
  ++turn_;
  try {
    switch (work) {
      case Work::kPush:
        return sum<float>(plain_, kOne);
      case Work::kRollCall:
        return sumInAChain();
      case Work::kLossless:
        return sumWithoutLoss();
      case Work::kPushTwoShot:
        return sum<float>(plain_, kTwo);
      case Work::kOneShot:
        return sum<int32_t>(plain_, kOne);
      case Work::kInPlaceOneShot:
        return sum<int32_t>(reachable_, kOne);
      case Work::kTwoShot:
        return sum<int32_t>(plain_, kTwo);
      case Work::kInPlaceTwoShot:
        return sum<int32_t>(reachable_, kTwo);
      case Work::kStreamed:
      case Work::kStaged: {
        AllreduceOptions options = work == Work::kStaged ? kOne : kTwo;
        options.codec = Codec::kBFloat16;
        return sum<float>(plain_, options);
      }
      case Work::kPushLookup:
      case Work::kBags:
        return lookUp<float>(work == Work::kBags);
      case Work::kFlaggedLookup:
        return lookUp<int32_t>(false);
      case Work::kNorm:
        return normalize(2);
      case Work::kShortNorm:
        return normalize(4);
      case Work::kExperts:
        return combineAndQuantize();
      case Work::kTiles:
        return multiply();
      case Work::kSkinnyGemm:
        return multiplyInAChain();
      case Work::kScatterAndGather:
        return scatterAndGather();
      case Work::kPushMoves:
        return swapParts();
      case Work::kStreamedMoves:
        return swapUnevenParts();
      case Work::kPooled:
        return sendSums();
      case Work::kBatches:
        return sendBagsAndLookUp();
      case Work::kRing:
        return passOn();
      case Work::kSparse:
        break;
    }
    return sumRows();
  } catch (const Error& error) {
    return error.what();
  }
}

void Workload::spoilReachableInput() const {
  rank_.copy(reachable_.get(), std::vector(kCount, -1).data(), kBytes);
}

}  // namespace car::test
