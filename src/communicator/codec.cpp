#include "car/codec.h"

#include "communicator/engine.h"
#include "compute/cpu_compute.h"
#include "format/codec.h"
#include "operators/checks.h"

namespace car {
namespace {

// A kernel counts bytes in 32 bits.
constexpr int64_t kElementsAtOnce = int64_t{1} << 27;

// Calls `body(compute, elements, offset of their codes, count)` for each part of the tensor.
template <class Body>
void forEachPart(Device device, Codec codec, const TensorView& view, const char* argument,
                 const void* codes, Stream stream, const Body& body) {
  const Layout tensor(view, argument);
  if (!isFloating(tensor.dtype)) {
    refuse("a codec needs a floating dtype, and ", argument, " is ", name(tensor.dtype));
  }
  if (!tensor.isFlat(kVectorBytes)) {
    refuse(argument, " must be dense, and aligned to 16 bytes");
  }
  if (encodedBytes(codec, tensor.count) > 0 &&
      (codes == nullptr || reinterpret_cast<uintptr_t>(codes) % kVectorBytes != 0)) {
    refuse("codes must point to memory that is aligned to 16 bytes");
  }
  const auto parts = [&](Compute& compute) {
    for (int64_t begin = 0; begin < tensor.count; begin += kElementsAtOnce) {
      body(compute, tensor.data + (begin * elementBytes(tensor.dtype)), codeBytes(codec, begin),
           std::min(kElementsAtOnce, tensor.count - begin));
    }
  };
  if (device.type == DeviceType::kCuda) {
    computeOnGpu(device.index, stream, parts);
  } else {
    CpuCompute compute;
    parts(compute);
  }
}

}  // namespace

size_t encodedBytes(Codec codec, int64_t count) {
  if (count < 0 || count >> kCountBits != 0) {
    refuse("count must be from 0 to 2^48 - 1, not ", count);
  }
  return codeBytes(codec, count);
}

void encode(Device device, Codec codec, const TensorView& input, void* codes, Stream stream) {
  forEachPart(device, codec, input, "input", codes, stream,
              [&](Compute& compute, const std::byte* elements, size_t offset, int64_t count) {
                compute.encode(codec, input.dtype, elements,
                               static_cast<std::byte*>(codes) + offset, count);
              });
}

void decode(Device device, Codec codec, const void* codes, const TensorView& output,
            Stream stream) {
  forEachPart(device, codec, output, "output", codes, stream,
              [&](Compute& compute, std::byte* elements, size_t offset, int64_t count) {
                compute.decode(codec, output.dtype, static_cast<const std::byte*>(codes) + offset,
                               elements, count, {});
              });
}

}  // namespace car
