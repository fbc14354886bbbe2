// The epilogue that adds a residual, and goes on to an RMSNorm and perhaps to FP8.
//
// In two-shot, a row's owner adds the residual, but every rank normalizes the row: all need the
// sums too, so sending the normed row as well would double the second shot.
#pragma once

#include "algorithms/sum.cuh"
#include "operators/norm/row_cluster.cuh"
#include "operators/norm/row_teams.cuh"

namespace car {

template <class Grid>
struct NormArgs {
  Grid grid;
  /// `norm` has only this kernel's rows.
  FlatNorm norm;
  /// A call's last kernel fails if any has, so it poisons all rows. The others poison none.
  NormOutputs poisoned;
};

/// A short plain norm is its call's only kernel, and has so few arguments that they load at once.
struct ShortPlainArgs {
  ClusterGrid grid;
  NormRows norm;
};

/// The hot case has no bias, no FP8, and a weight of the input's dtype. Leaving out the code for
/// those saves up to a fifth of a call's time.
inline bool isPlain(const FusedTask& sum, const FlatNorm& norm) {
  return sum.reduction.bias.data == nullptr && norm.codes == nullptr && !norm.otherWeight;
}

/// The `Team` is a RowTeam or a RowCluster. A derived epilogue may have `Arguments` of its own.
template <class T, bool kPlain, class Team = RowTeam,
          class Arguments = std::conditional_t<kPlain && Team::kIsLean, ShortPlainArgs,
                                               NormArgs<typename Team::Grid>>>
class Normalize {
 public:
  using Element = T;
  using Args = Arguments;

  static constexpr bool kIsElementwise = false;
  static constexpr bool kIsLean = Team::kIsLean;

  __device__ Normalize(const Group& group, const FusedTask& sum, const Args& task)
      : sum_(sum), task_(task), norm_(task.norm), team_(group, task.grid) {}

  __device__ ThreadRange range() const { return team_.range(); }

  __device__ void loadConstants() {
    const bool wide = hasWideWeight();
    const auto* weight =
        reinterpret_cast<const Vector*>(norm_.weight) + (team_.column() * (wide ? 2 : 1));
    weight_[0] = loadNowIf(team_.hasColumn(), weight);
    weight_[1] = loadNowIf(team_.hasColumn() && wide, weight + 1);
  }

  __device__ Vector prefetch(uint32_t index) const {
    return loadNowIf(norm_.residual != nullptr && exists(index),
                     reinterpret_cast<const Vector*>(norm_.residual) + index);
  }

  template <int kCapacity>
  __device__ __forceinline__ Vector reduce(const Vector (&values)[kCapacity], int sources,
                                           Vector residual, uint32_t index) const {
    const Reduction sum{sum_.reduction.dtype, ReduceOp::kSum,
                        kPlain ? Bias{} : sum_.reduction.bias};
    const Vector sums = reduceVectors<T>(values, sources, sum, index);
    return norm_.residual == nullptr ? sums
                                     : std::bit_cast<Vector>(added(std::bit_cast<Pack>(sums),
                                                                   std::bit_cast<Pack>(residual)));
  }

  __device__ void storeResult(uint32_t index, Vector result) const {
    store(norm_.sums, index, result);
  }

  __device__ Vector reload(uint32_t index) const {
    return loadNowIf(exists(index), reinterpret_cast<const Vector*>(norm_.sums) + index);
  }

  template <int kCount>
  __device__ __forceinline__ void complete(Step& step, const Batch<kCount>& results) {
    normalize(step, results, [&](const auto& valuesAt) {
      if constexpr (!kPlain) {
        if (norm_.codes != nullptr) [[unlikely]] {
          return quantize(step, results, valuesAt);
        }
      }
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        store(norm_.normed, results.index[n], narrowed<T>(valuesAt(n)));
      }
    });
  }

  __device__ void finish(Step& step) const {
    if constexpr (!kPlain) {
      if (norm_.staticScale != nullptr && threadInGrid() == 0) {
        *norm_.scales = *norm_.staticScale;
      }
    }
    step.finish(Poison{&task_, &sum_});
  }

 protected:
  /// Calls `use(valuesAt)`, where `valuesAt(n)` returns the normalized elements of the n-th result.
  template <int kCount, class Use>
  __device__ __forceinline__ void normalize(Step& step, const Batch<kCount>& results,
                                            const Use& use) {
    const auto sumsAt = [&](int n) { return widened(std::bit_cast<Pack>(results.value[n])); };
    const auto ifExists = [&](int n, float value) { return exists(results.index[n]) ? value : 0; };
    const Values gains = loadedGains();
    const auto inverses = team_.reduce(
        step, generate<kCount>([&](int n) { return ifExists(n, sumOfSquares(sumsAt(n))); }), Sum{},
        [&](float total) { return norm_.inFloat32.inverseRms(total); });
    const auto valuesAt = [&](int n) {
      return normalized(widened(afresh(results.value[n])), inverses[n], gains);
    };
    use(valuesAt);
  }

  __device__ bool exists(uint32_t index) const { return index < sum_.bytes / kVectorBytes; }

  template <class Value>
  __device__ void store(void* tensor, uint32_t index, const Value& value) const {
    using Word = std::conditional_t<sizeof(Value) == sizeof(uint64_t), uint64_t, uint32_t>;
    using Bits = std::conditional_t<sizeof(Value) == kVectorBytes, Vector, Word>;
    if (exists(index)) {
      static_cast<Bits*>(tensor)[index] = std::bit_cast<Bits>(value);
    }
  }

  const FusedTask& sum_;
  const Args& task_;
  const decltype(Args::norm)& norm_;
  Team team_;

 private:
  static constexpr int kLanes = Partial<T>::kLanes;

  using Pack = Packed<T, kLanes>;
  using Values = Packed<float, kLanes>;

  struct Poison {
    // All ones is a NaN in e4m3fn too.
    __device__ void operator()(uint32_t thread, uint32_t threads) const {
      const auto fill = [&](const NormOutputs::Range& range) {
        for (size_t i = thread; i < range.bytes / sizeof(uint32_t); i += threads) {
          static_cast<uint32_t*>(range.data)[i] = ~0U;
        }
      };
      if constexpr (std::is_same_v<Args, ShortPlainArgs>) {
        fill({args->norm.sums, sum->bytes});
        fill({args->norm.normed, sum->bytes});
      } else {
        for (const NormOutputs::Range& range : args->poisoned.ranges) {
          fill(range);
        }
      }
    }

    const Args* args;
    const FusedTask* sum;
  };

  __device__ bool hasWideWeight() const {
    if constexpr (!kPlain && sizeof(T) == 2) {
      return norm_.otherWeight;
    }
    return false;
  }

  // Hides an earlier widening, whose result the compiler would keep until registers ran out.
  __device__ __forceinline__ static Pack afresh(Vector value) {
    auto words = std::bit_cast<uint4>(value);
    asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
    return std::bit_cast<Pack>(words);
  }

  __device__ __forceinline__ Values loadedGains() const {
    if constexpr (sizeof(T) == 2) {
      if (hasWideWeight()) {
        return gainsOf(std::bit_cast<Values>(weight_), norm_.inFloat32.weightOffset);
      }
    }
    return gainsOf(std::bit_cast<Pack>(weight_[0]), norm_.inFloat32.weightOffset);
  }

  template <int kCount, class ValuesAt>
  __device__ __forceinline__ void quantize(Step& step, const Batch<kCount>& results,
                                           const ValuesAt& valuesAt) {
    const auto scales =
        scalesOf(step, generate<kCount>([&](int n) {
                   return exists(results.index[n]) ? largestMagnitude(valuesAt(n)) : 0;
                 }));
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      store(norm_.codes, results.index[n], float8CodesOf(valuesAt(n), float8FactorFor(scales[n])));
    }
    storeScales(results, scales);
  }

  // Returns the number of threads whose elements have one scale.
  __device__ uint32_t sharing() const { return static_cast<uint32_t>(norm_.blockSize) / kLanes; }

  template <int kCount>
  __device__ __forceinline__ Packed<float, kCount> scalesOf(Step& step,
                                                            Packed<float, kCount> largest) {
    if (norm_.staticScale != nullptr) {
      return generate<kCount>([&](int /*n*/) { return *norm_.staticScale; });
    }
    if (norm_.scalesRows()) {
      return team_.reduce(step, largest, Largest{}, [](float of) { return float8ScaleFor(of); });
    }
    largest = allAcrossWarp(largest, Largest{}, sharing());
    return generate<kCount>([&](int n) { return float8ScaleFor(largest[n]); });
  }

  template <int kCount>
  __device__ __forceinline__ void storeScales(const Batch<kCount>& results,
                                              const Packed<float, kCount>& scales) const {
    if (norm_.staticScale != nullptr || team_.column() % sharing() != 0) {
      return;
    }
    float* first = norm_.scales + (team_.column() / sharing() * norm_.scaleBlockStride);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (exists(results.index[n])) {
        first[results.index[n] / task_.grid.vectors * norm_.scaleRowStride] = scales[n];
      }
    }
  }

  /// The weight is kept as it is stored, so that nothing waits for it before the peers' data comes.
  std::array<Vector, 2> weight_;
};

template <class T>
  requires(sizeof(T) == 2)
struct PlainNorm : Normalize<T, true> {
  using Normalize<T, true>::Normalize;
};

template <SummedInFloat32 T>
struct AnyNorm : Normalize<T, false> {
  using Normalize<T, false>::Normalize;
};

template <class T>
  requires(sizeof(T) == 2)
struct ShortPlainNorm : Normalize<T, true, RowCluster> {
  using Normalize<T, true, RowCluster>::Normalize;
};

template <SummedInFloat32 T>
struct ShortNorm : Normalize<T, false, RowCluster> {
  using Normalize<T, false, RowCluster>::Normalize;
};

}  // namespace car
