#include "matrices.h"

#include <array>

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

void callTorch(const char* name, const char* overload, std::vector<StableIValue> stack) {
  checkTorch(torch_call_dispatcher(name, overload, stack.data(), TORCH_TARGET_VERSION), name);
  const Tensor result(stack[0]);
}

Tensor inDType(const Operand& operand, int32_t dtype, bool transposed) {
  const car::Matrix& matrix = operand.matrix;
  std::array sizes{matrix.rows, matrix.columns};
  std::array strides{matrix.rowStride, matrix.columnStride};
  if (transposed) {
    std::swap(sizes[0], sizes[1]);
    std::swap(strides[0], strides[1]);
  }
  Tensor seen = operand.tensor.strided(sizes, strides);
  return seen.dtype() == dtype ? std::move(seen) : seen.copy(dtype, transposed);
}

}  // namespace

Operand::Operand(Tensor given, const char* argument, car::Device device)
    : tensor(std::move(given)) {
  const bool fp8 = tensor.dtype() == aoti_torch_dtype_float8_e4m3fn();
  tensor.requireOn(argument, device);
  const auto dtype = fp8 ? car::DType{} : tensor.knownDType();
  if (!dtype) {
    throw std::invalid_argument(std::string(argument) +
                                " must be float32, float16, bfloat16, float64 or float8_e4m3fn");
  }
  auto found = asMatrix(tensor);
  if (!found || !suitsGemm(*found, aoti_torch_dtype_element_size(tensor.dtype()))) {
    tensor = tensor.copy(tensor.dtype());
    found = asMatrix(tensor);
  }
  matrix = found.value_or(car::Matrix{});
  matrix.dtype = *dtype;
  matrix.isFp8 = fp8;
}

void multiplyInTorch(const Operand& input, const Operand& weight,
                     const std::optional<Tensor>& inputScale,
                     const std::optional<Tensor>& weightScale, const Tensor& output) {
  const std::array sizes{input.matrix.rows, weight.matrix.rows};
  const std::array<int64_t, 2> dense{sizes[1], 1};
  const int32_t dtype = input.matrix.isFp8 ? aoti_torch_dtype_float32() : output.dtype();
  const Tensor rows = output.strided(sizes, dense);
  const Tensor product =
      dtype == output.dtype() ? rows.strided(sizes, dense) : rows.empty(sizes, dtype);
  const auto boxedProduct = [&] { return product.strided(sizes, dense).box(); };
  callTorch(
      "aten::mm", "out",
      {inDType(input, dtype, false).box(), inDType(weight, dtype, true).box(), boxedProduct()});
  const auto scaleBy = [&](const Tensor& scale, int dim) {
    std::array<int64_t, 2> strides{};
    strides.at(dim) = scale.count() == 1 ? 0 : 1;
    callTorch("aten::mul_", "Tensor",
              {boxedProduct(), scale.copy(dtype).strided(sizes, strides).box()});
  };
  if (inputScale && weightScale) {
    scaleBy(*inputScale, 0);
    scaleBy(*weightScale, 1);
  }
  if (dtype != output.dtype()) {
    rows.fillFrom(product);
  }
}

}  // namespace mylib
