// The staged forms of the pooled exchanges, with their local steps for both host and device.
#pragma once

#include "operators/batches/cells.h"
#include "operators/batches/pooled.h"

namespace car::pooled {

/// An item is one element of the result.
struct Matrices {
  /// Returns the first shard that has this column of the result.
  CAR_INLINE const Columns::Shard* shardAt(int64_t column) const {
    return shards + countWhile(shardCount, [&](int64_t i) {
             return shards[i].inResult + shards[i].dim <= column;
           });
  }

  CAR_INLINE int64_t inPacked(int64_t item, const Columns::Shard& shard) const {
    return (item / width * packedWidth) + shard.inPacked + (item % width) - shard.inResult;
  }

  Cells packed;
  Cells result;
  int64_t packedWidth;
  int64_t width;
  const Columns::Shard* shards;
  int64_t shardCount;
};

struct MoveColumns : Matrices {
  CAR_INLINE void operator()(int64_t item) const {
    const int64_t place = inPacked(item, *shardAt(item % width));
    packs ? packed.copy(place, result, item) : result.copy(item, packed, place);
  }

  bool packs;
};

/// Adds the float32 sums of the shards that have the same columns, takes any mean, and rounds.
template <class T>
struct FinishBags : Matrices {
  CAR_INLINE void operator()(int64_t item) const {
    const Columns::Shard* first = shardAt(item % width);
    float sum = packed.as<float>()[inPacked(item, *first)];
    for (const auto* next = first + 1;
         next < shards + shardCount && next->inResult == first->inResult; ++next) {
      sum += packed.as<float>()[inPacked(item, *next)];
    }
    if (areMeans[first->feature] != 0) {
      const int64_t length = lengths[(first->feature * batch) + (item / width)];
      sum /= static_cast<float>(std::max<int64_t>(length, 1));
    }
    result.as<T>()[item] = narrow<T>(static_cast<Accumulator<T>>(sum));
  }

  const int64_t* areMeans;
  Cells lengths;
  int64_t batch;
};

inline Matrices matricesOf(const Columns& columns, Cells packed, Cells result,
                           const Borrowed& shards) {
  return {packed,
          result,
          columns.packedWidth(),
          columns.width,
          reinterpret_cast<const Columns::Shard*>(shards.get()),
          std::ssize(columns.shards)};
}

/// `steps` are HostSteps or GpuSteps.
template <class LocalSteps>
void run(const PooledAllToAll& call, const LocalSteps& steps) {
  const PooledExchange& pooled = call.pooled;
  if (pooled.columns.isPacked()) {
    steps.exchange(pooled.between(call.owned, call.result));
    return;
  }
  const Layout layout(call.result, "the result");
  const Borrowed result = steps.flat(layout);
  const Borrowed packed = steps.borrow(layout.bytes());
  const Borrowed shards = steps.upload(pooled.columns.shards);
  const MoveColumns move{matricesOf(pooled.columns, {packed.get(), layout.dtype},
                                    {result.get(), layout.dtype}, shards),
                         pooled.reverse};
  steps.forEach(pooled.reverse ? layout.count : 0, move);
  steps.exchange(pooled.between(call.owned, {packed.get(), layout.dtype, pooled.packedShape()}));
  steps.forEach(pooled.reverse ? 0 : layout.count, move);
}

/// `pool(sums)` fills that matrix, which is dense and has the owned shape.
template <class LocalSteps, class Pool>
void run(const PooledLookup& call, const LocalSteps& steps, const Pool& pool) {
  const PooledExchange& pooled = call.pooled;
  const auto roomFor = [&](const std::array<int64_t, 2>& shape) {
    return steps.borrow(shape[0] * shape[1] * sizeof(float));
  };
  const std::array ownedShape = pooled.ownedShape();
  const Borrowed owned = roomFor(ownedShape);
  const Borrowed packed = roomFor(pooled.packedShape());
  const Borrowed shards = steps.upload(pooled.columns.shards);
  const Borrowed areMeans = steps.upload(call.areMeans);
  const Borrowed lengths = call.lengths ? steps.flat(*call.lengths) : nullptr;
  const TensorView sums{owned.get(), DType::kFloat32, ownedShape};
  if (!call.shards.empty()) {
    pool(sums);
  }
  steps.exchange(pooled.between(sums, {packed.get(), DType::kFloat32, pooled.packedShape()}));
  visitFloating(call.output.dtype, [&]<class T>(T /*type*/) {
    steps.forEach(call.output.count,
                  FinishBags<T>{matricesOf(pooled.columns, {packed.get(), DType::kFloat32},
                                           {call.output.data, call.output.dtype}, shards),
                                reinterpret_cast<const int64_t*>(areMeans.get()),
                                {lengths.get(), call.lengths ? call.lengths->dtype : DType::kInt64},
                                pooled.batch()});
  });
}

}  // namespace car::pooled
