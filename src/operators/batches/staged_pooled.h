// The staged forms of the pooled exchanges, with their local steps for both host and device.
#pragma once

#include "operators/batches/cells.h"
#include "operators/batches/pooled.h"
#include "operators/batches/team.h"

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
      sum /= divisorOfMean(lengths[(first->feature * batch) + (item / width)]);
    }
    result.as<T>()[item] = narrow<T>(static_cast<Accumulator<T>>(sum));
  }

  const int64_t* areMeans;
  Cells lengths;
  int64_t batch;
};

/// This step has one tile.
struct ReportFindings {
  template <class Team>
  CAR_INLINE void operator()(const Team& team, int64_t /*only*/) const {
    for (int64_t owner = 0; team.thread() == 0 && owner < ranks; ++owner) {
      if (findings[owner].isBad != 0) {
        team.report(ofOwner(findings[owner].badIndex, owner));
        return;
      }
    }
  }

  const Finding* findings;
  int64_t ranks;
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

/// The last step of a lookup, from the float32 `packed` sums of all owners to the output.
template <class LocalSteps>
class Finish {
 public:
  Finish(const PooledLookup& call, const LocalSteps& steps)
      : call_(call),
        steps_(steps),
        packed_(
            steps.borrow(call.pooled.batch() * call.pooled.columns.packedWidth() * sizeof(float))),
        shards_(steps.upload(call.pooled.columns.shards)),
        areMeans_(steps.upload(call.areMeans)),
        lengths_(call.lengths ? steps.flat(*call.lengths) : nullptr) {}

  std::byte* packed() const { return packed_.get(); }

  void run() const {
    const Layout& output = call_.output;
    visitFloating(output.dtype, [&]<class T>(T /*type*/) {
      steps_.forEach(
          output.count,
          FinishBags<T>{matricesOf(call_.pooled.columns, {packed(), DType::kFloat32},
                                   {output.data, output.dtype}, shards_),
                        reinterpret_cast<const int64_t*>(areMeans_.get()),
                        {lengths_.get(), call_.lengths ? call_.lengths->dtype : DType::kInt64},
                        call_.pooled.batch()});
    });
  }

 private:
  const PooledLookup& call_;
  const LocalSteps& steps_;
  Borrowed packed_;
  Borrowed shards_;
  Borrowed areMeans_;
  Borrowed lengths_;
};

/// `pool(sums, finding)` fills that matrix, which is dense and has the owned shape. It leaves any
/// bad index in `finding`, which a second exchange then brings to all ranks.
template <class LocalSteps, class Pool>
void run(const PooledLookup& call, const LocalSteps& steps, const Pool& pool) {
  const PooledExchange& pooled = call.pooled;
  const int64_t ranks = pooled.owners.ranks();
  const std::array ownedShape = pooled.ownedShape();
  const Borrowed owned = steps.borrow(ownedShape[0] * ownedShape[1] * sizeof(float));
  const Borrowed own = steps.upload(std::vector<Finding>(1));
  const Borrowed findings = steps.borrow(ranks * sizeof(Finding));
  const Finish finish(call, steps);
  const TensorView sums{owned.get(), DType::kFloat32, ownedShape};
  if (!call.shards.empty()) {
    pool(sums, reinterpret_cast<Finding*>(own.get()));
  }
  steps.exchange(pooled.between(sums, {finish.packed(), DType::kFloat32, pooled.packedShape()}));
  steps.exchange(pooled.exchange.gathering(own.get(), findings.get(),
                                           sizeof(Finding) / sizeof(int64_t), ranks));
  finish.run();
  steps.forEachTile(1, ReportFindings{reinterpret_cast<const Finding*>(findings.get()), ranks});
}

}  // namespace car::pooled
