// The basic types of the API: element types, reductions, devices and tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

struct CUstream_st;

namespace car {

/// kByte is only moved. A tensor of any other type can be seen as bytes, with one more dimension.
enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat64, kInt32, kInt64, kByte };

enum class ReduceOp : uint8_t { kSum, kAvg, kMax, kMin };

/// How floating data is encoded on the wire. docs/codecs.md helps to choose. kLossless gives the
/// bits of kNone for any call, and is a hint that only some kernels take.
enum class Codec : uint8_t { kNone, kBFloat16, kFp8, kInt8, kInt6, kInt4, kFloat16, kLossless };

enum class Algorithm : uint8_t { kAuto, kOneShot, kTwoShot, kNccl };

enum class Route : uint8_t { kCustom, kNccl, kHierarchical };

enum class Transport : uint8_t { kAuto, kP2p, kNccl, kHost };

enum class DeviceType : uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  /// This is the CUDA device's number in this process. The CPU ignores it.
  int index = 0;
};

/// A `cudaStream_t`. CPU communicators ignore it.
using Stream = CUstream_st*;

/// A borrowed tensor on the communicator's device. It may lie at any address.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::span<const int64_t> sizes{};
  /// Strides are in elements, and none is negative. Without any, the tensor is row-major and dense.
  std::span<const int64_t> strides{};
  /// With kByte, the tag is any number that says what the bytes stand for. Ranks must agree on it.
  uint8_t tag = 0;
  /// With kByte, a failed GPU call leaves this value in each byte of an output.
  uint8_t poison = 0;
};

struct AllreduceOptions {
  ReduceOp op = ReduceOp::kSum;
  Algorithm algorithm = Algorithm::kAuto;
  /// The bias is added once. It has the input's dtype, and the shape of the input or of its last
  /// dimension. It holds the same values on every rank.
  std::optional<TensorView> bias{};
  /// A lossy codec serves only sums and averages of floating types.
  Codec codec = Codec::kNone;
};

/// These return the spellings that the torch operators use, such as "bfloat16" and "two_shot".
std::string_view name(DType dtype);
std::string_view name(ReduceOp op);
std::string_view name(Codec codec);
std::string_view name(Algorithm algorithm);
std::string_view name(Route route);
std::string_view name(Transport transport);
std::string_view name(DeviceType type);

}  // namespace car
