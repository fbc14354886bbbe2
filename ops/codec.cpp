// torch.ops.mylib.car_encode and car_decode.

#include "car/codec.h"

#include <torch/csrc/stable/library.h>

#include <string>

#include "arguments.h"
#include "kernel.h"

namespace mylib {
namespace {

int64_t countOf(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count >> 48 != 0) {
      throw std::invalid_argument("shape has a size that is negative or too large");
    }
  }
  return count;
}

void requireFloating(int32_t dtype, const std::string& argument) {
  if (dtype != aoti_torch_dtype_float32() && dtype != aoti_torch_dtype_float16() &&
      dtype != aoti_torch_dtype_bfloat16() && dtype != aoti_torch_dtype_float64()) {
    throw std::invalid_argument(argument + " must be float32, float16, bfloat16 or float64");
  }
}

void encode(StableIValue* stack) {
  Tensor given(stack[0]);
  const car::Codec codec = parseBlockCodec(Text(stack[1]).view());
  const car::Device device = given.knownDevice("input");
  requireFloating(given.dtype(), "input");
  const Tensor input = std::move(given).flat("input");
  const auto bytes = static_cast<int64_t>(car::encodedBytes(codec, countOf(input.sizes())));
  Tensor codes = input.empty({&bytes, 1}, aoti_torch_dtype_uint8());
  car::encode(device, codec, input.view("input", device), const_cast<void*>(codes.data()),
              currentStream(device));
  stack[0] = std::move(codes).box();
}

void decode(StableIValue* stack) {
  Tensor given(stack[0]);
  const Text codecName(stack[1]);
  const std::vector<int64_t> shape = unboxList<int64_t>(stack[2]);
  const int32_t dtype = unboxDType(stack[3]).value_or(aoti_torch_dtype_float32());
  requireFloating(dtype, "out_dtype");
  const car::Codec codec = parseBlockCodec(codecName.view());
  const car::Device device = given.knownDevice("codes");
  const Tensor codes = std::move(given).flat("codes");
  if (codes.dtype() != aoti_torch_dtype_uint8()) {
    throw std::invalid_argument("codes must be uint8, as car_encode returns them");
  }
  const size_t needed = car::encodedBytes(codec, countOf(shape));
  if (const size_t bytes = countOf(codes.sizes()); bytes != needed) {
    throw std::invalid_argument("codes has " + std::to_string(bytes) +
                                " bytes, but this codec and shape take " + std::to_string(needed) +
                                "; pass the codec and the input's shape that car_encode had");
  }
  Tensor output = codes.empty(shape, dtype);
  car::decode(device, codec, codes.data(), output.mutableView("output", device),
              currentStream(device));
  stack[0] = std::move(output).box();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(mylib, library) {
  library.def("car_encode(Tensor input, str codec) -> Tensor");
  library.def(
      "car_decode(Tensor codes, str codec, SymInt[] shape, *, ScalarType? out_dtype=None) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(mylib, CompositeExplicitAutograd, library) {
  library.impl("car_encode", kernel<encode>);
  library.impl("car_decode", kernel<decode>);
}

}  // namespace mylib
