#include "matrices.h"

namespace mylib {
namespace {

// Returns nothing if the tensor's rows are not evenly spaced.
std::optional<car::Matrix> asMatrix(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  car::Matrix matrix{.data = tensor.data(),
                     .rows = 1,
                     .columns = sizes.back(),
                     .rowStride = sizes.back(),
                     .columnStride = sizes.back() == 1 ? 1 : strides.back()};
  bool even = true;
  for (size_t dim = sizes.size() - 1; dim-- > 0;) {
    if (sizes[dim] != 1) {
      matrix.rowStride = matrix.rows == 1 ? strides[dim] : matrix.rowStride;
      even = even && strides[dim] == matrix.rows * matrix.rowStride;
      matrix.rows *= sizes[dim];
    }
  }
  return even || matrix.rows == 0 || matrix.columns == 0 ? std::optional(matrix) : std::nullopt;
}

bool suitsGemm(const car::Matrix& matrix, size_t elementBytes) {
  const auto address = reinterpret_cast<uintptr_t>(matrix.data);
  const bool byRow = matrix.columnStride == 1 && matrix.rowStride >= matrix.columns;
  if (elementBytes == 1) {
    return byRow && (address | static_cast<uintptr_t>(matrix.rowStride)) % 16 == 0;
  }
  return address % elementBytes == 0 &&
         (byRow || (matrix.rowStride == 1 && matrix.columnStride >= matrix.rows));
}

}  // namespace

Operand::Operand(Tensor given, const char* argument, car::Device device, bool isQuantized)
    : tensor(std::move(given)) {
  const bool fp8 = tensor.dtype() == aoti_torch_dtype_float8_e4m3fn();
  tensor.requireOn(argument, device);
  auto dtype = fp8 ? car::DType{} : tensor.knownDType();
  if (tensor.dtype() == aoti_torch_dtype_uint8()) {
    dtype = car::DType::kByte;
  }
  if (!dtype) {
    throw std::invalid_argument(std::string(argument) +
                                " must be float32, float16, bfloat16, float64 or float8_e4m3fn, or "
                                "uint8 if it is an int4 weight");
  }
  auto found = asMatrix(tensor);
  const size_t elementBytes = aoti_torch_dtype_element_size(tensor.dtype());
  if (!found || !(isQuantized ? found->columnStride == 1 : suitsGemm(*found, elementBytes))) {
    tensor = tensor.copy(tensor.dtype());
    found = asMatrix(tensor);
  }
  matrix = found.value_or(car::Matrix{});
  matrix.dtype = *dtype;
  matrix.isFp8 = fp8;
}

}  // namespace mylib
