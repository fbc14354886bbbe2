#include "cpu_gemm.h"

#include <array>

namespace mylib {
namespace {

// Up to this many 16-bit rows, a row's bits must not depend on the others.
constexpr int64_t kMostRowsApart = 32;

void callTorch(const char* name, const char* overload, std::vector<StableIValue> stack) {
  checkTorch(torch_call_dispatcher(name, overload, stack.data(), TORCH_TARGET_VERSION), name);
  const Tensor result(stack[0]);
}

// The dispatcher takes ownership of its arguments, so each gets a handle of its own.
StableIValue lent(const Tensor& tensor) {
  return tensor.strided(tensor.sizes(), tensor.strides()).box();
}

Tensor tensorOf(const car::Matrix& matrix, bool transposed = false) {
  std::array sizes{matrix.rows, matrix.columns};
  std::array strides{matrix.rowStride, matrix.columnStride};
  if (transposed) {
    std::swap(sizes[0], sizes[1]);
    std::swap(strides[0], strides[1]);
  }
  return Tensor::onCpuAt(
      matrix.data, sizes, strides,
      matrix.isFp8 ? aoti_torch_dtype_float8_e4m3fn() : torchDType(matrix.dtype));
}

Tensor inDType(Tensor tensor, int32_t dtype, bool byColumn = false) {
  return tensor.dtype() == dtype ? std::move(tensor) : tensor.copy(dtype, byColumn);
}

void multiply(const Tensor& left, const Tensor& right, const Tensor& product) {
  callTorch("aten::mm", "out", {lent(left), lent(right), lent(product)});
}

car::Matrix rowOf(car::Matrix matrix, int64_t row) {
  const size_t width = aoti_torch_dtype_element_size(torchDType(matrix.dtype));
  matrix.data = static_cast<const std::byte*>(matrix.data) + (row * matrix.rowStride * width);
  matrix.rows = 1;
  return matrix;
}

// Torch chooses its kernel by the sizes, strides and alignment, so all rows use the same buffers.
void multiplyByRows(const car::Matrix& input, const Tensor& right, const car::Matrix& product) {
  const Tensor row = right.empty(std::array<int64_t, 2>{1, input.columns}, right.dtype());
  const Tensor result = right.empty(std::array<int64_t, 2>{1, product.columns}, right.dtype());
  for (int64_t index = 0; index < input.rows; ++index) {
    row.fillFrom(tensorOf(rowOf(input, index)));
    multiply(row, right, result);
    tensorOf(rowOf(product, index)).fillFrom(result);
  }
}

void scaleAlong(int dim, const Tensor& product, const Tensor& scale) {
  std::array<int64_t, 2> strides{};
  strides.at(dim) = scale.count() == 1 ? 0 : 1;
  callTorch("aten::mul_", "Tensor",
            {lent(product), scale.copy(product.dtype()).strided(product.sizes(), strides).box()});
}

}  // namespace

car::CpuGemm torchGemm(const std::optional<Tensor>& inputScale,
                       const std::optional<Tensor>& weightScale) {
  return [&](const car::Matrix& input, const car::Matrix& weight, const car::TensorView& output) {
    const car::Matrix product{.data = output.data,
                              .dtype = output.dtype,
                              .rows = input.rows,
                              .columns = weight.rows,
                              .rowStride = weight.rows};
    if (product.rows == 0 || product.columns == 0) {
      return;
    }
    const int32_t dtype = input.isFp8 ? aoti_torch_dtype_float32() : torchDType(output.dtype);
    const Tensor right = inDType(tensorOf(weight, true), dtype, true);
    const bool isNarrow =
        input.dtype == car::DType::kBFloat16 || input.dtype == car::DType::kFloat16;
    if (input.isFp8 && inputScale && weightScale) {
      const Tensor wide = right.empty(output.sizes, dtype);
      multiply(inDType(tensorOf(input), dtype), right, wide);
      scaleAlong(0, wide, *inputScale);
      scaleAlong(1, wide, *weightScale);
      tensorOf(product).fillFrom(wide);
    } else if (isNarrow && input.rows <= kMostRowsApart && input.columns > 0) {
      multiplyByRows(input, right, product);
    } else {
      multiply(inDType(tensorOf(input), dtype), right, tensorOf(product));
    }
  };
}

}  // namespace mylib
