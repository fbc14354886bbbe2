// Converts arguments from the dispatcher's stack to the library's types. It uses the C shims alone,
// since the wrappers in torch's headers allocate, and some releases of them leak strings.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "car/linear.h"
#include "car/tables.h"
#include "car/tuning.h"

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

inline int64_t unboxInteger(StableIValue boxed) {
  return static_cast<int64_t>(boxed);
}

/// The unbox functions take ownership of their argument.
template <class Unbox>
auto unboxOptional(StableIValue boxed, const Unbox& unbox) {
  const std::unique_ptr<StableIValue> inner(reinterpret_cast<StableIValue*>(boxed));
  return inner ? std::optional(unbox(*inner)) : std::nullopt;
}

template <class Item>
std::vector<Item> unboxList(StableIValue boxed) {
  const std::unique_ptr<StableListOpaque, decltype(&torch_delete_list)> list(
      reinterpret_cast<StableListHandle>(boxed), torch_delete_list);
  size_t size = 0;
  checkTorch(torch_list_size(list.get(), &size), "reading a list");
  std::vector<Item> items;
  items.reserve(size);
  for (size_t i = 0; i < size; ++i) {
    StableIValue item = 0;
    checkTorch(torch_list_get_item(list.get(), i, &item), "reading a list");
    items.emplace_back(item);
  }
  return items;
}

using Sizes = std::vector<int64_t>;

/// Returns an `int[]?` argument, which is empty for None.
inline Sizes unboxSizes(StableIValue boxed) {
  return unboxOptional(boxed, unboxList<int64_t>).value_or(Sizes{});
}

/// Returns a `ScalarType?` argument as one of torch's dtype codes.
inline std::optional<int32_t> unboxDType(StableIValue boxed) {
  return unboxOptional(boxed, [](StableIValue inner) { return static_cast<int32_t>(inner); });
}

/// Owns a tensor argument or result.
class Tensor {
 public:
  explicit Tensor(StableIValue boxed);
  static std::optional<Tensor> optional(StableIValue boxed);

  /// Hands the tensor over to the stack.
  StableIValue box() &&;

  /// Returns nothing for devices other than the CPU and CUDA.
  std::optional<car::Device> device() const;

  /// Throws std::invalid_argument, naming `argument`, for any other device.
  car::Device knownDevice(const char* argument) const;

  /// Throws std::invalid_argument, naming `argument`, unless this is strided and on `device`.
  void requireOn(const char* argument, car::Device device) const;

  /// This form is for a call without a communicator, whose input is on `device`.
  void requireBesideInput(const char* argument, car::Device device) const;

  /// These throw as `requireOn` does, and also for a dtype that cannot be reduced.
  car::TensorView view(const char* argument, car::Device device) const;
  car::TensorView mutableView(const char* argument, car::Device device) const;

  /// Throws as `requireOn` does, and also unless the tensor is a matrix whose dtype fits `format`.
  /// The caller sets the shard's place in its table.
  car::Shard asShard(car::TableFormat format, car::Device device) const;

  /// Returns one of torch's dtype codes.
  int32_t dtype() const;
  std::optional<car::DType> knownDType() const;
  std::span<const int64_t> sizes() const;
  std::span<const int64_t> strides() const;
  int64_t count() const;
  const void* data() const;
  void* mutableData() const;

  /// Returns a new dense tensor on this one's device. `byColumn` stores the last dimension as the
  /// outermost.
  Tensor empty(std::span<const int64_t> sizes, int32_t dtype, bool byColumn = false) const;
  static Tensor bytesOnGpu(size_t count, int index);
  /// The tensor does not own `data`.
  static Tensor onCpuAt(const void* data, std::span<const int64_t> sizes,
                        std::span<const int64_t> strides, int32_t dtype);
  Tensor emptyLike() const { return empty(sizes(), dtype()); }

  /// Returns this tensor if it is dense and aligned to 16 bytes, or else a copy that is. Throws as
  /// `view` does for a sparse tensor.
  Tensor flat(const char* argument) &&;

  /// Returns a view with other sizes and strides, which starts at the same first element.
  Tensor strided(std::span<const int64_t> sizes, std::span<const int64_t> strides) const;

  /// Returns a copy that is laid out as `empty` would lay it out.
  Tensor copy(int32_t dtype, bool byColumn = false) const;
  void fillFrom(const Tensor& source) const;

  bool sharesStorageWith(const Tensor& other) const;

 private:
  explicit Tensor(AtenTensorHandle handle);

  bool isOn(car::Device device) const;

  std::unique_ptr<AtenTensorOpaque, decltype(&aoti_torch_delete_tensor_object)> handle_;
};

/// A tensor of any dtype, for a call that only moves it. It must outlive its view.
class Moved {
 public:
  /// Throws as `requireOn` does.
  Moved(const Tensor& tensor, const char* argument, car::Device device);
  static Moved written(const Tensor& tensor, const char* argument, car::Device device);

  car::TensorView view() const { return {data_, dtype_, sizes_, strides_, tag_, poison_}; }

 private:
  void* data_;
  car::DType dtype_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  uint8_t tag_;
  uint8_t poison_;
};

std::optional<car::TensorView> viewOf(const std::optional<Tensor>& tensor, const char* argument,
                                      car::Device device);

/// Returns the enumerator from `first` to `last` that `text` names. If there is none, throws
/// std::invalid_argument with their names.
template <class Enum>
Enum parse(std::string_view text, const char* argument, Enum last, Enum first = {}) {
  for (int value = static_cast<int>(first); value <= static_cast<int>(last); ++value) {
    if (text == name(static_cast<Enum>(value))) {
      return static_cast<Enum>(value);
    }
  }
  std::string message = std::string(argument) + " '" + std::string(text) + "' is not supported";
  for (int value = static_cast<int>(first); value <= static_cast<int>(last); ++value) {
    message += value == static_cast<int>(first) ? "; use one of '" : ", '";
    message.append(name(static_cast<Enum>(value))).append("'");
  }
  throw std::invalid_argument(message);
}

car::ReduceOp parseOp(std::string_view text);
car::Codec parseCodec(std::string_view text);
car::Codec parseBlockCodec(std::string_view text);
car::Algorithm parseAlgorithm(std::string_view text);
car::Kernel parseKernel(std::string_view text);
car::Transport parseTransport(std::string_view text);
car::DeviceType parseDeviceType(std::string_view text);

/// Returns torch's current stream, or null on the CPU.
car::Stream currentStream(car::Device device);

int32_t torchDeviceType(car::DeviceType type);

/// `dtype` is not kByte.
int32_t torchDType(car::DType dtype);

/// Torch's cache may hold all free memory, so temporary memory comes from torch. It allocates on
/// the current stream, which is the call's.
car::Borrow borrowFromTorch(int gpu);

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
