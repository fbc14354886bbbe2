#include "collective/sparse_allreduce.h"

#include <numeric>
#include <stdexcept>

#include "compute/cpu_rows.h"
#include "format/codec.h"
#include "format/text.h"

namespace car {
namespace {

using Indices = std::vector<int64_t>;

Indices distinct(Indices indices) {
  std::ranges::sort(indices);
  indices.erase(std::ranges::unique(indices).begin(), indices.end());
  return indices;
}

Indices placesIn(const Indices& sorted, std::span<const int64_t> indices) {
  Indices places(indices.size());
  std::ranges::transform(indices, places.begin(), [&](int64_t index) {
    return std::ranges::lower_bound(sorted, index) - sorted.begin();
  });
  return places;
}

// Returns how many distinct rows each rank has.
std::vector<size_t> agreeOnCounts(const Indices& own, int64_t tableRows, Steps& steps) {
  struct Summary {
    size_t count;
    int64_t lowest;
    int64_t highest;
  };
  const Summary summary{own.size(), own.empty() ? 0 : own.front(), own.empty() ? -1 : own.back()};
  std::vector<size_t> counts;
  for (const auto& [count, lowest, highest] : steps.gatherValues(std::vector{summary})) {
    if (lowest < 0 || highest >= tableRows) {
      throw std::out_of_range(concat("indices has ", lowest < 0 ? lowest : highest, " on rank ",
                                     counts.size(), ", but num_rows is ", tableRows));
    }
    counts.push_back(count);
  }
  return counts;
}

// Room for `counts[r]` items of `bytes` from each rank r.
struct Gathered {
  Gathered(std::vector<size_t> counts, size_t bytes) {
    std::ranges::for_each(counts, [&](size_t& count) { count *= bytes; });
    memory = std::make_unique_for_overwrite<std::byte[]>(std::reduce(counts.begin(), counts.end()));
    parts = Steps::consecutive(memory.get(), counts);
  }

  std::unique_ptr<std::byte[]> memory;
  std::vector<Piece> parts;
};

std::span<const int64_t> indicesIn(Piece part) {
  return {reinterpret_cast<const int64_t*>(part.data), part.bytes / sizeof(int64_t)};
}

void addOwnRows(const SparseAllreduce& call, const Indices& places, RowSums& sums) {
  const Layout& values = call.values;
  std::vector<std::byte> copy(values.isFlat() ? 0 : values.count * elementBytes(values.dtype));
  if (!copy.empty()) {
    CpuCompute().pack(values, 0, values.count, copy.data());
  }
  sums.add(values.dtype, copy.empty() ? values.data : copy.data(), call.width, places);
}

// Sends this rank's rows, and adds all ranks' to `total`, as an allreduce of that would.
void addAllRows(const RowSums& own, const Gathered& indices, const std::vector<size_t>& counts,
                const Indices& touched, int64_t width, const SparseOptions& options, RowSums& total,
                Steps& steps) {
  const Codec codec = options.codec;
  const DType dtype = total.dtype();
  const bool coded = codec != Codec::kNone;
  CpuCompute compute;
  const Gathered rows(counts, coded ? codeBytes(codec, width) : width * elementBytes(dtype));
  const Piece sent = rows.parts[steps.rank()];
  if (coded) {
    compute.encode(codec, dtype, own.data(), sent.data, own.count());
  } else {
    std::copy_n(own.data(), sent.bytes, sent.data);
  }
  steps.allGather(rows.parts);
  const RowSums decoded(dtype, coded ? static_cast<int64_t>(std::ranges::max(counts)) : 0, width);
  for (int rank = 0; rank < steps.worldSize(); ++rank) {
    const Indices places = placesIn(touched, indicesIn(indices.parts[rank]));
    if (coded) {
      compute.decode(codec, dtype, rows.parts[rank].data, decoded.data(),
                     std::ssize(places) * width, {});
    }
    total.add(dtype, coded ? decoded.data() : rows.parts[rank].data, width, places);
  }
  if (options.op == ReduceOp::kAvg) {
    total.average(steps.worldSize());
  }
  if (coded) {
    // Over the codes that were received, which are at least as many.
    compute.encode(codec, dtype, total.data(), rows.memory.get(), total.count());
    compute.decode(codec, dtype, rows.memory.get(), total.data(), total.count(), {});
  }
}

}  // namespace

void allreduceRows(const SparseAllreduce& call, const SparseAllocator& allocate, Steps& steps) {
  Indices given(call.indices.size());
  for (int64_t i = 0; i < call.indices.size(); ++i) {
    given[i] = call.indices[i];
  }
  const Indices own = distinct(given);
  const std::vector<size_t> counts = agreeOnCounts(own, call.tableRows, steps);
  const Gathered indices(counts, sizeof(int64_t));
  std::ranges::copy(own, reinterpret_cast<int64_t*>(indices.parts[steps.rank()].data));
  steps.allGather(indices.parts);
  const auto* all = reinterpret_cast<const int64_t*>(indices.memory.get());
  const size_t sent = std::reduce(counts.begin(), counts.end());
  const Indices touched = distinct({all, all + sent});

  // Each row has blocks of its own, so that its codes do not depend on which others are touched.
  const bool coded = call.options.codec != Codec::kNone;
  const int64_t width = coded ? roundUp<int64_t>(call.width, kBlockElements) : call.width;
  const DType dtype = call.values.dtype;
  RowSums total(dtype, std::ssize(touched), width);
  if (sent >= 2 * touched.size()) {
    addOwnRows(call, placesIn(touched, given), total);
    steps.allreduce(total.data(), total.count(), total.dtype(), call.options.op,
                    call.options.codec);
  } else {
    RowSums coalesced(dtype, std::ssize(own), width);
    addOwnRows(call, placesIn(own, given), coalesced);
    addAllRows(coalesced, indices, counts, touched, width, call.options, total, steps);
  }
  const SparseOutput output = allocate(std::ssize(touched));
  std::ranges::copy(touched, output.indices);
  total.store(dtype, static_cast<std::byte*>(output.values), call.width);
}

}  // namespace car
