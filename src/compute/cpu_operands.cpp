// Makes a GEMM's dense operands on the CPU.

#include "compute/cpu_tiles.h"

namespace car {

void CpuCompute::activate(const GatedRows& input, std::byte* output) {
  visitFloating(input.dtype, [&]<class T>(T /*type*/) {
    vectorized(VectorLevel::kBaseline, [&] {
      for (int64_t row = 0; row < input.rows; ++row) {
        for (int64_t column = 0; column < input.width; ++column) {
          reinterpret_cast<T*>(output)[(row * input.width) + column] =
              input.activated<T>(row, column);
        }
      }
    });
  });
}

void CpuCompute::dequantize(const QuantizedWeight& weight, DType dtype, std::byte* output) {
  visitQuantized(weight.format, dtype, [&]<WeightFormat kFormat, class T>() {
    vectorized(level_, [&] {
      for (int64_t row = 0; row < weight.rows; ++row) {
        T* __restrict values = reinterpret_cast<T*>(output) + (row * weight.columns);
        for (int64_t first = 0; first < weight.columns; first += kWeightGroup) {
          const WeightGroup group = weight.groupAt<kFormat>(row, first);
          const int64_t end = std::min(first + kWeightGroup, weight.columns);
          for (int64_t column = first; column < end; ++column) {
            values[column] = narrow<T>(group.value<kFormat>(column));
          }
        }
      }
    });
  });
}

}  // namespace car
