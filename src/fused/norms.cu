#include <bit>

#include "fused/instances.cuh"
#include "fused/norm_epilogue.cuh"
#include "fused/pull_two_shot.cuh"
#include "fused/pushes.cuh"

namespace car {
namespace {

template <Push kForm>
struct Pushing {
  using Kernel = void (*)(Group, FusedTask, NormEnding);

  template <class Norm, int kCapacity>
  static Kernel kernel() {
    return pushKernel<kForm, Norm, kCapacity>();
  }
};

struct Pulling {
  using Kernel = void (*)(Group, FusedTask, Offer, NormEnding);

  template <class Norm, int kCapacity>
  static Kernel kernel() {
    return pullTwoShotKernel<Norm, kCapacity>;
  }
};

template <class Family>
using Norms = Instances<Family, PlainNorm, AnyNorm>;

}  // namespace

NormOutputs NormOutputs::of(const FlatNorm& norm) {
  const size_t count = norm.rows * norm.width;
  const size_t bytes = count * elementBytes(norm.dtype);
  if (norm.codes == nullptr) {
    return {{{norm.sums, bytes}, {norm.normed, bytes}, {}}};
  }
  const size_t scales = norm.staticScale != nullptr ? 1 : count / norm.blockSize;
  return {{{norm.sums, bytes}, {norm.codes, count}, {norm.scales, scales * sizeof(float)}}};
}

bool canFuse(const Group& group, const FlatNorm& norm) {
  const auto lanes = static_cast<int64_t>(kVectorBytes / elementBytes(norm.dtype));
  const bool withinWarp = std::has_single_bit(static_cast<uint64_t>(norm.blockSize)) &&
                          norm.blockSize >= lanes && norm.blockSize <= lanes * kWarp;
  return !group.heapsOnHost && norm.dtype != DType::kFloat64 && norm.rows > 0 &&
         norm.width % lanes == 0 && RowGrid::fits(group, norm.width / lanes) &&
         (norm.blockSize == 0 || norm.blockSize == norm.width || withinWarp);
}

void fusedNorm(const Group& group, Method method, FusedTask task, const Offer& offer,
               const FlatNorm& norm, const NormOutputs& poisoned, Stream stream) {
  const auto vectors = static_cast<uint32_t>(norm.width * elementBytes(norm.dtype) / kVectorBytes);
  const auto rows = static_cast<uint32_t>(
      method == Method::kPushOneShot ? norm.rows : divideUp<int64_t>(norm.rows, group.worldSize));
  const RowGrid grid = RowGrid::over(group, rows, vectors);
  const NormEnding ending{norm, grid, poisoned};
  cutIntoSlices(task, group, rows * vectors);
  const bool plain = isPlain(task, norm);
  const auto push = [&](const auto& instance) {
    launch(instance(norm.dtype, group.worldSize, plain), grid.launch(group, 1, stream), group, task,
           ending);
  };
  if (method == Method::kPushOneShot) {
    push(rows > grid.teams * grid.depth ? Norms<Pushing<Push::kLong>>::of
                                        : Norms<Pushing<Push::kShort>>::of);
  } else if (method == Method::kPushTwoShot) {
    push(Norms<Pushing<Push::kTwoShot>>::of);
  } else {
    launch(Norms<Pulling>::of(norm.dtype, group.worldSize, plain), grid.launch(group, 0, stream),
           group, task, withOwnSliceInPlace(offer, group, task), ending);
  }
}

void loadFusedNorms(int worldSize) {
  Norms<Pushing<Push::kShort>>::load(worldSize);
  Norms<Pushing<Push::kLong>>::load(worldSize);
  Norms<Pushing<Push::kTwoShot>>::load(worldSize);
  Norms<Pulling>::load(worldSize);
}

}  // namespace car
