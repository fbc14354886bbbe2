#include "arguments.h"

#include <dlfcn.h>
#include <torch/headeronly/core/ScalarType.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "car/errors.h"
#include "kernel.h"

namespace mylib {
namespace {

template <class Value>
Value get(AOTITorchError (*getter)(AtenTensorHandle, Value*), AtenTensorHandle tensor) {
  Value value{};
  checkTorch(getter(tensor, &value), "reading a tensor");
  return value;
}

// Torch's codes are in the order of car::DType.
const auto& dtypeCodes() {
  static const std::array kCodes{aoti_torch_dtype_float32(),  aoti_torch_dtype_float16(),
                                 aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float64(),
                                 aoti_torch_dtype_int32(),    aoti_torch_dtype_int64()};
  return kCodes;
}

std::optional<car::DType> dtypeOf(AtenTensorHandle tensor) {
  const auto& codes = dtypeCodes();
  const auto* found = std::ranges::find(codes, get(aoti_torch_get_dtype, tensor));
  return found == codes.end() ? std::nullopt
                              : std::optional(static_cast<car::DType>(found - codes.begin()));
}

void requireStrided(AtenTensorHandle tensor, const char* argument) {
  if (get(aoti_torch_get_layout, tensor) != aoti_torch_layout_strided()) {
    throw std::invalid_argument(std::string(argument) + " is not a dense tensor; call to_dense()");
  }
}

std::string nameOf(std::optional<car::Device> device) {
  if (!device) {
    return "an unsupported device";
  }
  return device->type == car::DeviceType::kCpu ? "cpu" : "cuda:" + std::to_string(device->index);
}

// The stable ABI does not say why an allocation has failed, but its arguments are known to be good.
void checkAllocation(AOTITorchError result, const char* what) {
  if (result != AOTI_TORCH_SUCCESS) {
    throw OutOfMemory(std::string("torch is out of memory for ") + what);
  }
}

}  // namespace

void checkTorch(AOTITorchError result, const char* what) {
  if (result != AOTI_TORCH_SUCCESS) {
    throw car::Error(std::string(what) + " failed; torch has logged the cause");
  }
}

Text::Text(StableIValue boxed)
    : handle_(reinterpret_cast<StringHandle>(boxed), torch_delete_string) {}

std::string_view Text::view() const {
  const char* data = nullptr;
  size_t length = 0;
  checkTorch(torch_string_c_str(handle_.get(), &data), "reading a string");
  checkTorch(torch_string_length(handle_.get(), &length), "reading a string");
  return {data, length};
}

StableIValue boxText(std::string_view text) {
  StringHandle handle = nullptr;
  checkTorch(torch_new_string_handle(text.data(), text.size(), &handle), "making a string");
  return reinterpret_cast<StableIValue>(handle);
}

Tensor::Tensor(AtenTensorHandle handle) : handle_(handle, aoti_torch_delete_tensor_object) {}

Tensor::Tensor(StableIValue boxed) : Tensor(reinterpret_cast<AtenTensorHandle>(boxed)) {}

std::optional<Tensor> Tensor::optional(StableIValue boxed) {
  return unboxOptional(boxed, [](StableIValue inner) { return Tensor(inner); });
}

StableIValue Tensor::box() && {
  return reinterpret_cast<StableIValue>(handle_.release());
}

std::optional<car::Device> Tensor::device() const {
  const int32_t type = get(aoti_torch_get_device_type, handle_.get());
  if (type == aoti_torch_device_type_cuda()) {
    return car::Device{car::DeviceType::kCuda, get(aoti_torch_get_device_index, handle_.get())};
  }
  return type == aoti_torch_device_type_cpu() ? std::optional(car::Device{}) : std::nullopt;
}

car::Device Tensor::knownDevice(const char* argument) const {
  if (const auto found = device()) {
    return *found;
  }
  throw std::invalid_argument(std::string(argument) + " must be on the CPU or a CUDA device");
}

bool Tensor::isOn(car::Device device) const {
  const auto actual = this->device();
  return actual && actual->type == device.type &&
         (device.type == car::DeviceType::kCpu || actual->index == device.index);
}

void Tensor::requireBesideInput(const char* argument, car::Device device) const {
  if (!isOn(device)) {
    throw std::invalid_argument(std::string(argument) + " is on " + nameOf(this->device()) +
                                ", but input is on " + nameOf(device));
  }
}

void Tensor::requireOn(const char* argument, car::Device device) const {
  if (!isOn(device)) {
    throw std::invalid_argument(std::string(argument) + " is on " + nameOf(this->device()) +
                                ", but the communicator is on " + nameOf(device) +
                                "; move the tensor, or call mylib.init with its device");
  }
  requireStrided(handle_.get(), argument);
}

car::Shard Tensor::asShard(car::TableFormat format, car::Device device) const {
  requireOn("shard", device);
  const auto elements = dtypeOf(handle_.get());
  if (format == car::TableFormat::kDense ? !elements : dtype() != aoti_torch_dtype_uint8()) {
    throw std::invalid_argument("shard has a dtype that does not fit format '" +
                                std::string(car::name(format)) +
                                "'; a quantized one is uint8, and a dense one float32, float16, "
                                "bfloat16, float64, int32 or int64");
  }
  if (sizes().size() != 2) {
    throw std::invalid_argument("shard must have two dimensions, not " +
                                std::to_string(sizes().size()));
  }
  const int64_t* strides = get(aoti_torch_get_strides, handle_.get());
  return {data(),     format,    elements.value_or(car::DType::kFloat32), sizes()[0], sizes()[1],
          strides[0], strides[1]};
}

std::optional<car::DType> Tensor::knownDType() const {
  return dtypeOf(handle_.get());
}

car::TensorView Tensor::view(const char* argument, car::Device device) const {
  requireOn(argument, device);
  AtenTensorHandle tensor = handle_.get();
  const auto dtype = dtypeOf(tensor);
  if (!dtype) {
    throw std::invalid_argument(std::string(argument) +
                                " has a dtype that is not supported; mylib takes float32, "
                                "float16, bfloat16, float64, int32 or int64");
  }
  const auto shape = sizes();
  return {const_cast<void*>(data()),
          *dtype,
          shape,
          {get(aoti_torch_get_strides, tensor), shape.size()}};
}

car::TensorView Tensor::mutableView(const char* argument, car::Device device) const {
  car::TensorView result = view(argument, device);
  result.data = mutableData();
  return result;
}

int32_t Tensor::dtype() const {
  return get(aoti_torch_get_dtype, handle_.get());
}

std::span<const int64_t> Tensor::sizes() const {
  return {get(aoti_torch_get_sizes, handle_.get()),
          static_cast<size_t>(get(aoti_torch_get_dim, handle_.get()))};
}

std::span<const int64_t> Tensor::strides() const {
  return {get(aoti_torch_get_strides, handle_.get()), sizes().size()};
}

int64_t Tensor::count() const {
  return get(aoti_torch_get_numel, handle_.get());
}

const void* Tensor::data() const {
  return get(torch_get_const_data_ptr, handle_.get());
}

void* Tensor::mutableData() const {
  return get(torch_get_mutable_data_ptr, handle_.get());
}

Tensor Tensor::empty(std::span<const int64_t> sizes, int32_t dtype, bool byColumn) const {
  AtenTensorHandle tensor = handle_.get();
  const auto dims = static_cast<int64_t>(sizes.size());
  std::vector<int64_t> strides(dims, 1);
  for (int64_t dim = dims - (byColumn ? 2 : 1); dim > 0; --dim) {
    strides[dim - 1] = strides[dim] * std::max<int64_t>(sizes[dim], 1);
  }
  if (byColumn && dims > 1) {
    strides.back() = strides[0] * std::max<int64_t>(sizes[0], 1);
  }
  AtenTensorHandle result = nullptr;
  checkAllocation(aoti_torch_empty_strided(dims, sizes.data(), strides.data(), dtype,
                                           get(aoti_torch_get_device_type, tensor),
                                           get(aoti_torch_get_device_index, tensor), &result),
                  "the output");
  return Tensor(result);
}

Tensor Tensor::bytesOnGpu(size_t count, int index) {
  const auto size = static_cast<int64_t>(count);
  const int64_t stride = 1;
  AtenTensorHandle result = nullptr;
  checkAllocation(aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                                           aoti_torch_device_type_cuda(), index, &result),
                  "a call's temporary memory");
  return Tensor(result);
}

Tensor Tensor::onCpuAt(const void* data, std::span<const int64_t> sizes,
                       std::span<const int64_t> strides, int32_t dtype) {
  AtenTensorHandle result = nullptr;
  checkTorch(aoti_torch_create_tensor_from_blob(
                 const_cast<void*>(data), static_cast<int64_t>(sizes.size()), sizes.data(),
                 strides.data(), 0, dtype, aoti_torch_device_type_cpu(), 0, &result),
             "viewing memory as a tensor");
  return Tensor(result);
}

Tensor Tensor::flat(const char* argument) && {
  requireStrided(handle_.get(), argument);
  if (get(aoti_torch_is_contiguous, handle_.get()) &&
      reinterpret_cast<uintptr_t>(data()) % 16 == 0) {
    return std::move(*this);
  }
  return copy(dtype());
}

Tensor Tensor::strided(std::span<const int64_t> sizes, std::span<const int64_t> strides) const {
  AtenTensorHandle result = nullptr;
  checkTorch(aoti_torch__reinterpret_tensor(handle_.get(), static_cast<int64_t>(sizes.size()),
                                            sizes.data(), strides.data(), 0, &result),
             "viewing a tensor");
  return Tensor(result);
}

Tensor Tensor::copy(int32_t dtype, bool byColumn) const {
  Tensor made = empty(sizes(), dtype, byColumn);
  made.fillFrom(*this);
  return made;
}

void Tensor::fillFrom(const Tensor& source) const {
  checkTorch(aoti_torch_copy_(handle_.get(), source.handle_.get(), 0), "copying a tensor");
}

bool Tensor::sharesStorageWith(const Tensor& other) const {
  const auto storageOf = [](AtenTensorHandle tensor) {
    return reinterpret_cast<uintptr_t>(get(torch_get_const_data_ptr, tensor)) -
           (get(aoti_torch_get_storage_offset, tensor) *
            aoti_torch_dtype_element_size(get(aoti_torch_get_dtype, tensor)));
  };
  return storageOf(handle_.get()) == storageOf(other.handle_.get());
}

namespace {

using Type = torch::headeronly::ScalarType;

// Returns the byte that a NaN is made of, for the types that are only moved and have a NaN.
uint8_t poisonOf(Type type) {
  switch (type) {
    case Type::Float8_e4m3fnuz:
    case Type::Float8_e5m2fnuz:
      return 0x80;
    case Type::Float8_e4m3fn:
    case Type::Float8_e5m2:
    case Type::Float8_e8m0fnu:
    case Type::ComplexHalf:
    case Type::ComplexFloat:
    case Type::ComplexDouble:
      return 0xff;
    default:
      return 0;
  }
}

}  // namespace

Moved::Moved(const Tensor& tensor, const char* argument, car::Device device) {
  tensor.requireOn(argument, device);
  constexpr std::array kQuantized{Type::QInt8, Type::QUInt8, Type::QInt32, Type::QUInt4x2,
                                  Type::QUInt2x4};
  if (std::ranges::count(kQuantized, static_cast<Type>(tensor.dtype())) > 0) {
    throw std::invalid_argument(
        std::string(argument) +
        " is a quantized tensor, whose scale would be lost; pass its int_repr()");
  }
  data_ = const_cast<void*>(tensor.data());
  dtype_ = tensor.knownDType().value_or(car::DType::kByte);
  tag_ = static_cast<uint8_t>(tensor.dtype());
  poison_ = poisonOf(static_cast<Type>(tensor.dtype()));
  sizes_.assign(tensor.sizes().begin(), tensor.sizes().end());
  strides_.assign(tensor.strides().begin(), tensor.strides().end());
  const auto width = static_cast<int64_t>(aoti_torch_dtype_element_size(tensor.dtype()));
  if (dtype_ == car::DType::kByte && width > 1) {
    for (int64_t& stride : strides_) {
      stride *= width;
    }
    sizes_.push_back(width);
    strides_.push_back(1);
  }
}

Moved Moved::written(const Tensor& tensor, const char* argument, car::Device device) {
  Moved moved(tensor, argument, device);
  moved.data_ = tensor.mutableData();
  return moved;
}

std::optional<car::TensorView> viewOf(const std::optional<Tensor>& tensor, const char* argument,
                                      car::Device device) {
  return tensor ? std::optional(tensor->view(argument, device)) : std::nullopt;
}

car::ReduceOp parseOp(std::string_view text) {
  return parse(text, "op", car::ReduceOp::kMin);
}

car::Codec parseCodec(std::string_view text) {
  return parse(text, "codec", car::Codec::kLossless);
}

car::Codec parseBlockCodec(std::string_view text) {
  return parse(text, "codec", car::Codec::kFloat16, car::Codec::kBFloat16);
}

car::Algorithm parseAlgorithm(std::string_view text) {
  return parse(text, "algorithm", car::Algorithm::kNccl);
}

car::Kernel parseKernel(std::string_view text) {
  return parse(text, "kernel", car::Kernel::kPushInTurns);
}

car::Transport parseTransport(std::string_view text) {
  return parse(text, "transport", car::Transport::kHost);
}

car::DeviceType parseDeviceType(std::string_view text) {
  return parse(text, "device", car::DeviceType::kCuda);
}

car::Stream currentStream(car::Device device) {
  if (device.type == car::DeviceType::kCpu) {
    return nullptr;
  }
  // The function lives in a library that CPU builds of torch lack.
  static const auto kGetStream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* found =
        library == nullptr ? nullptr : dlsym(library, "aoti_torch_get_current_cuda_stream");
    if (found == nullptr) {
      throw car::Error("this torch has no CUDA support; install a CUDA build of it");
    }
    return reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(found);
  }();
  void* stream = nullptr;
  checkTorch(kGetStream(device.index, &stream), "finding the current stream");
  return static_cast<car::Stream>(stream);
}

int32_t torchDType(car::DType dtype) {
  return dtypeCodes().at(static_cast<size_t>(dtype));
}

car::Borrow borrowFromTorch(int gpu) {
  return [gpu](size_t bytes, car::Stream /*stream*/) {
    const auto owner = std::make_shared<Tensor>(Tensor::bytesOnGpu(bytes, gpu));
    return std::shared_ptr<void>(owner, const_cast<void*>(owner->data()));
  };
}

int32_t torchDeviceType(car::DeviceType type) {
  return type == car::DeviceType::kCpu ? aoti_torch_device_type_cpu()
                                       : aoti_torch_device_type_cuda();
}

AllreduceArguments::AllreduceArguments(const StableIValue* stack)
    : input(stack[0]),
      bias(Tensor::optional(stack[1])),
      op(stack[2]),
      codec(stack[3]),
      algorithm(stack[4]) {}

car::AllreduceOptions AllreduceArguments::options(car::Device device) const {
  return {parseOp(op.view()), parseAlgorithm(algorithm.view()), viewOf(bias, "bias", device),
          parseCodec(codec.view())};
}

}  // namespace mylib
