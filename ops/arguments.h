// From the dispatcher's stack to the library's types. Uses the C shims alone, since the wrappers in
// torch's headers allocate, and some releases of them leak strings.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "car/types.h"

namespace mylib {

/// Throws car::Error if a call into torch has failed. Torch has then logged the cause.
void checkTorch(AOTITorchError result, const char* what);

/// Owns a `str` argument.
class Text {
 public:
  explicit Text(StableIValue boxed);
  std::string_view view() const;

 private:
  std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle_;
};

StableIValue boxText(std::string_view text);

/// Each takes over its argument: an `int[]`, or a `ScalarType?` as one of torch's codes.
std::vector<int64_t> unboxIntegers(StableIValue boxed);
std::optional<int32_t> unboxDType(StableIValue boxed);

/// Owns a tensor argument or result.
class Tensor {
 public:
  explicit Tensor(StableIValue boxed);
  static std::optional<Tensor> optional(StableIValue boxed);

  /// Hands the tensor over to the stack.
  StableIValue box() &&;

  /// Nothing for devices other than the CPU and CUDA.
  std::optional<car::Device> device() const;

  /// Throws std::invalid_argument, naming `argument`, unless it is on `device` and can be reduced.
  car::TensorView view(const char* argument, car::Device device) const;
  car::TensorView mutableView(const char* argument, car::Device device) const;

  /// One of torch's codes.
  int32_t dtype() const;
  std::span<const int64_t> sizes() const;
  const void* data() const;

  /// Dense, on this one's device.
  Tensor empty(std::span<const int64_t> sizes, int32_t dtype) const;
  Tensor emptyLike() const { return empty(sizes(), dtype()); }

  /// This tensor if it is dense and aligned to 16 bytes, or else a copy that is. Throws as `view`
  /// does for one that is sparse.
  Tensor flat(const char* argument) &&;

  Tensor clone() const;
  bool sharesStorageWith(const Tensor& other) const;

 private:
  explicit Tensor(AtenTensorHandle handle);

  std::unique_ptr<AtenTensorOpaque, decltype(&aoti_torch_delete_tensor_object)> handle_;
};

/// Each throws std::invalid_argument with the names that it knows.
car::ReduceOp parseOp(std::string_view text);
car::Codec parseCodec(std::string_view text, car::Codec first = car::Codec::kNone);
car::Algorithm parseAlgorithm(std::string_view text);
car::Transport parseTransport(std::string_view text);
car::DeviceType parseDeviceType(std::string_view text);

/// Null on the CPU.
car::Stream currentStream(car::Device device);

int32_t torchDeviceType(car::DeviceType type);

/// The arguments that all allreduce operators start with: input, bias, op, codec, algorithm.
struct AllreduceArguments {
  explicit AllreduceArguments(const StableIValue* stack);

  car::AllreduceOptions options(car::Device device) const;

  static constexpr int kCount = 5;

  Tensor input;
  std::optional<Tensor> bias;
  Text op;
  Text codec;
  Text algorithm;
};

}  // namespace mylib
