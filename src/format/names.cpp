#include <array>

#include "car/linear.h"
#include "car/norm.h"
#include "car/tables.h"
#include "car/tuning.h"

namespace car {
namespace {

template <class Enum, size_t kCount>
std::string_view pick(Enum value, const std::array<const char*, kCount>& names) {
  const auto index = static_cast<size_t>(value);
  return index < kCount ? names[index] : "unknown";
}

}  // namespace

std::string_view name(DType dtype) {
  return pick(dtype,
              std::array{"float32", "float16", "bfloat16", "float64", "int32", "int64", "bytes"});
}

std::string_view name(ReduceOp op) {
  return pick(op, std::array{"sum", "avg", "max", "min"});
}

std::string_view name(Codec codec) {
  return pick(codec, std::array{"none", "bf16", "fp8", "int8", "int6", "int4", "fp16", "lossless"});
}

std::string_view name(Algorithm algorithm) {
  return pick(algorithm, std::array{"auto", "one_shot", "two_shot", "nccl"});
}

std::string_view name(Kernel kernel) {
  return pick(kernel, std::array{"push_one_shot", "push_two_shot", "pull_one_shot", "pull_two_shot",
                                 "push_in_turns"});
}

std::string_view name(Route route) {
  return pick(route, std::array{"custom", "nccl", "hierarchical"});
}

std::string_view name(Transport transport) {
  return pick(transport, std::array{"auto", "p2p", "nccl", "host"});
}

std::string_view name(TableFormat format) {
  return pick(format, std::array{"dense", "fused8", "fused4", "fused2", "tbe8", "tbe4", "tbe2"});
}

std::string_view name(WeightFormat format) {
  return pick(format, std::array{"dense", "fp8", "int4"});
}

std::string_view name(BlockFormat format) {
  return pick(format, std::array{"nvfp4", "mxfp4", "mxfp8", "fp8_ue8m0"});
}

std::string_view name(ScaleLayout layout) {
  return pick(layout, std::array{"linear", "swizzled", "packed"});
}

std::string_view name(Activation activation) {
  return pick(activation, std::array{"none", "silu_mul"});
}

std::string_view name(BagMode mode) {
  return pick(mode, std::array{"sum", "mean"});
}

std::string_view name(OutOfRange outOfRange) {
  return pick(outOfRange, std::array{"error", "zero"});
}

std::string_view name(DeviceType type) {
  return pick(type, std::array{"cpu", "cuda"});
}

}  // namespace car
