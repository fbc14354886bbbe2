#include "operators/norm/gpu_norm.h"

#include "compute/cuda_compute.h"
#include "operators/allreduce/gpu_allreduce.h"
#include "operators/checks.h"

namespace car {
namespace {

// Returns whether the scales are dense, with the row changing fastest.
bool isByColumn(const Layout& scales, int64_t rows) {
  return scales.dims == 2 && scales.sizes[1] == rows && scales.strides[0] == rows &&
         scales.strides[1] == 1 && reinterpret_cast<uintptr_t>(scales.data) % sizeof(float) == 0;
}

// Returns a norm that has its sizes and types, and no tensors yet.
FlatNorm shapeOf(const NormTask& task) {
  FlatNorm norm{};
  norm.dtype = task.sums.dtype;
  norm.otherWeight = task.weight.dtype != task.sums.dtype;
  norm.width = task.weight.count;
  norm.rows = norm.width > 0 ? task.sums.count / norm.width : 0;
  norm.blockSize = task.blockSize;
  return norm;
}

// The result area holds a slice, which is half a chunk between two ranks.
int64_t mostRowsOfKernel(const FlatNorm& norm) {
  return static_cast<int64_t>(kChunkBytes / elementBytes(norm.dtype)) / norm.width / 2 * 2;
}

template <class Kernel>
void fuse(const GpuCall& on, const Allreduce& sum, const FlatNorm& norm, const Kernel& kernel) {
  const Method method = rowOf(sum.schedule.method).forRows.value_or(sum.schedule.method);
  CudaCompute compute(on.stream);
  const int64_t most = mostRowsOfKernel(norm);
  on.awaitPeersInBackground();
  for (int64_t first = 0; first < norm.rows; first += most) {
    const FlatNorm part = norm.part(first, std::min(most, norm.rows - first));
    const Chunk chunk =
        openChunk(sum, first * norm.width, part.rows * norm.width, compute, on.resources.scratch);
    FusedCall fused = fusedCallOf(on, chunk, method);
    fused.task.isPushed = sum.isPushed;
    kernel(fused, part, first + most >= norm.rows ? NormOutputs::of(norm) : NormOutputs{});
  }
}

}  // namespace

FlatNorm flatten(const NormTask& task, const GpuCall& on, NormCopies& copies) {
  CudaCompute compute(on.stream);
  auto flat = [&, used = 0](const Layout& tensor, size_t alignment) mutable {
    return (copies.at(used++) = flattened(tensor, compute, on.memory, alignment)).get();
  };
  FlatNorm norm = shapeOf(task);
  norm.startsEarly = on.group.dependentLaunch && !on.resources.topology.maxBlocks;
  norm.inFloat32 = NormConstants<float>::of(norm.width, task.eps, task.weightOffset);
  norm.inFloat64 = NormConstants<double>::of(norm.width, task.eps, task.weightOffset);
  norm.residual = task.residual ? flat(*task.residual, kVectorBytes) : nullptr;
  norm.weight = flat(task.weight, kVectorBytes);
  norm.sums = task.sums.data;
  norm.normed = task.normed;
  if (const auto& scales = task.scales) {
    const int64_t blocks = norm.width / task.blockSize;
    const bool byRow = scales->isFlat();
    norm.codes = task.codes;
    norm.scales = reinterpret_cast<float*>(scales->data);
    norm.scaleRowStride = byRow ? blocks : 1;
    norm.scaleBlockStride = byRow ? 1 : norm.rows;
  }
  if (const auto& given = task.staticScale) {
    // A scale is often one element of a larger tensor. It is not aligned then, but needs no copy.
    norm.staticScale = reinterpret_cast<const float*>(flat(*given, 1));
  }
  return norm;
}

FlatNorm FlatNorm::part(int64_t first, int64_t count) const {
  const auto advance = [](auto*& pointer, size_t by) { pointer += pointer != nullptr ? by : 0; };
  const size_t bytes = first * width * elementBytes(dtype);
  FlatNorm made = *this;
  made.rows = count;
  advance(made.residual, bytes);
  advance(made.sums, bytes);
  advance(made.normed, bytes);
  advance(made.codes, first * width);
  advance(made.scales, staticScale != nullptr ? 0 : first * scaleRowStride);
  return made;
}

// A kernel writes its results while it still reads its inputs, and moves whole vectors.
void NormedAllreduce::checkForGpu() const {
  const auto check = [&](const void* data, size_t bytes, size_t alignment, const char* argument) {
    if (bytes > 0 && reinterpret_cast<uintptr_t>(data) % alignment != 0) {
      refuse(argument, " must be aligned to ", alignment, " bytes on a GPU");
    }
    for (const auto* read : {&sum.input, sum.bias ? &*sum.bias : nullptr,
                             task.staticScale ? &*task.staticScale : nullptr}) {
      if (read != nullptr && read->overlaps(data, bytes)) {
        refuse(argument, " overlaps input, bias or scale; on a GPU, pass separate tensors");
      }
    }
  };
  checkAlignedForGpu(task.sums, "residual_out");
  const auto& scales = task.scales;
  if (!scales) {
    check(task.normed, task.sums.count * elementBytes(task.sums.dtype), kVectorBytes, "normed");
    return;
  }
  if (!scales->isFlat() && !isByColumn(*scales, task.sums.count / task.weight.count)) {
    refuse("scales must be dense on a GPU, by row or by column");
  }
  check(task.codes, task.sums.count, kVectorBytes, "codes");
  check(scales->data, scales->count * sizeof(float), sizeof(float), "scales");
}

// A copy would borrow memory after the push, and the caller's allocator may throw anything.
bool NormedAllreduce::takesPushedInput(const Group& group) const {
  const FlatNorm norm = shapeOf(task);
  const bool copies =
      !task.weight.isFlat(kVectorBytes) || (task.residual && !task.residual->isFlat(kVectorBytes));
  return sum.schedule.method == Method::kPushOneShot && !copies && canFuse(group, norm) &&
         callsRoll(group, norm);
}

bool isOnePlainKernel(const NormedAllreduce& call, const GpuCall& on) {
  const FlatNorm norm = shapeOf(call.task);
  return isFused(call, on) && norm.rows <= mostRowsOfKernel(norm) &&
         elementBytes(norm.dtype) == 2 && !norm.otherWeight && !call.sum.bias && !call.task.scales;
}

void queueWithKernel(const NormedAllreduce& call, const GpuCall& on,
                     const std::function<void(const FusedCall&, const FlatNorm&)>& kernel) {
  NormCopies copies;
  fuse(on, call.sum, flatten(call.task, on, copies),
       [&](const FusedCall& sum, const FlatNorm& norm, const NormOutputs& /*poisoned*/) {
         kernel(sum, norm);
       });
}

bool isFused(const NormedAllreduce& call, const GpuCall& on) {
  const FlatNorm norm = shapeOf(call.task);
  const auto method = rowOf(call.sum.schedule.method).forRows;
  if (!method || !canFuse(on.group, norm)) {
    return false;
  }
  return fusingPays(on.resources.topology,
                    {.method = *method,
                     .bytes = call.task.sums.bytes(),
                     .cover = coverOf(on.group, norm, *method),
                     .quantizes = call.task.scales || call.spec.kind == Operator::kRmsNormQuant,
                     .holdsRows = canHoldRows(norm)});
}

bool holdsRows(const NormedAllreduce& call) {
  return canHoldRows(shapeOf(call.task));
}

void NormedAllreduce::queueWithoutSum(const GpuCall& on) const {
  NormCopies copies;
  normalizeOnGpu(on.group, flatten(task, on, copies), on.stream);
}

void NormedAllreduce::queueOnGpu(const GpuCall& on) const {
  checkForGpu();
  NormCopies copies;
  const FlatNorm norm = flatten(task, on, copies);
  if (isFused(*this, on)) {
    fuse(on, sum, norm, fusedNorm);
  } else {
    sum.queueOnGpu(on);
    normalizeOnGpu(on.group, norm, on.stream);
  }
}

}  // namespace car
