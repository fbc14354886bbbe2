#include "operators/linear/linear.h"

#include <array>

#include "format/hash.h"
#include "operators/checks.h"

namespace car {
namespace {

std::string_view dtypeOf(const Matrix& matrix) {
  return matrix.isFp8 ? "float8_e4m3fn" : name(matrix.dtype);
}

void checkMatrix(const Matrix& matrix, const char* argument, const Layout& output) {
  if (!matrix.isFp8 && !isFloating(matrix.dtype)) {
    refuse(argument, " must be floating, and is ", dtypeOf(matrix));
  }
  if (std::min({matrix.rows, matrix.columns, matrix.rowStride, matrix.columnStride}) < 0) {
    refuse(argument, " has a negative size or stride");
  }
  if (matrix.rows == 0 || matrix.columns == 0) {
    return;
  }
  if (matrix.data == nullptr) {
    refuse(argument, " has no data");
  }
  const int64_t reach =
      1 + ((matrix.rows - 1) * matrix.rowStride) + ((matrix.columns - 1) * matrix.columnStride);
  if (output.overlaps(matrix.data, reach * (matrix.isFp8 ? 1 : elementBytes(matrix.dtype)))) {
    refuse("output overlaps ", argument, "; pass separate tensors");
  }
}

void checkDTypes(const Matrix& input, const Matrix& weight, DType output) {
  if (dtypeOf(input) != dtypeOf(weight)) {
    refuse("weight has dtype ", dtypeOf(weight), "; convert it to the input's, ", dtypeOf(input));
  }
  const bool narrow = input.isFp8 || elementBytes(input.dtype) == 2;
  const bool usual =
      input.isFp8 ? output == DType::kFloat16 || output == DType::kBFloat16 : output == input.dtype;
  if (!usual && (!narrow || output != DType::kFloat32)) {
    refuse("out_dtype cannot be ", name(output), " for ", dtypeOf(input), "; use ",
           input.isFp8 ? "bfloat16, float16" : dtypeOf(input), narrow ? " or float32" : "");
  }
}

std::optional<Layout> checkedScale(const std::optional<TensorView>& scale, const char* argument,
                                   const Matrix& matrix, const Layout& output) {
  if (scale.has_value() != matrix.isFp8) {
    refuse(argument, matrix.isFp8 ? " is needed for" : " is only for",
           " float8_e4m3fn, and input is ", dtypeOf(matrix));
  }
  if (!scale) {
    return std::nullopt;
  }
  const Layout layout(*scale, argument);
  // The shape matters too, since a scale for each block of a row may come to the same count.
  const bool byRow =
      layout.count == matrix.rows &&
      (layout.count <= 1 || scale->sizes.back() == 1 || scale->sizes.back() == matrix.rows);
  if (layout.dtype != DType::kFloat32 || (layout.count != 1 && !byRow)) {
    refuse(argument, " must be one float32, or one for each of ", matrix.rows,
           " rows as [..., 1] or [rows], and is ", name(layout.dtype), " ", shapeOf(scale->sizes));
  }
  if (layout.overlaps(output)) {
    refuse("output overlaps ", argument, "; pass separate tensors");
  }
  return layout;
}

}  // namespace

Linear checkedLinear(const Matrix& input, const Matrix& weight, const TensorView& output,
                     const LinearOptions& options) {
  const Layout products(output, "output");
  checkMatrix(input, "input", products);
  checkMatrix(weight, "weight", products);
  checkDTypes(input, weight, output.dtype);
  if (weight.columns != input.columns) {
    refuse("weight has shape ", shapeOf(std::array{weight.rows, weight.columns}),
           "; its rows need the ", input.columns, " elements that those of input have");
  }
  if (!products.isFlat() || output.sizes.empty() || output.sizes.back() != weight.rows ||
      products.count != input.rows * weight.rows) {
    refuse("output must be dense, with ", input.rows, " rows of ", weight.rows, ", and is ",
           shapeOf(output.sizes));
  }
  if (const auto& bias = options.bias; bias && bias->dtype != output.dtype) {
    refuse("bias has dtype ", name(bias->dtype), "; convert it to the output's, ",
           name(output.dtype));
  }
  const Allreduce sum =
      checkedAllreduce(output, output, {.bias = options.bias, .codec = options.codec});
  return {{input, weight, output.dtype,
           checkedScale(options.inputScale, "input_scale", input, products),
           checkedScale(options.weightScale, "weight_scale", weight, products)},
          sum,
          {.kind = Operator::kLinear,
           .count = products.count,
           .dtype = output.dtype,
           .codec = options.codec,
           .digest = digestOf(weight.rows, sum.spec.biasCount)},
          options.multiplyOnCpu};
}

CallPlan Linear::plan(const Topology& topology) {
  if (topology.device == DeviceType::kCpu && !multiplyOnCpu) {
    refuse("multiplyOnCpu is needed, since the CPU engine has no GEMM");
  }
  tiles = TilePlan::of(topology, sum.spec, gemm.input.rows, gemm.weight.rows);
  return {signatureOf(spec), tiles.route, sum.output.bytes()};
}

void Linear::runOnCpu(const CpuCall& on) const {
  multiplyOnCpu();
  allreduceInSteps(on, sum, tiles.scheduleOf(on.topology, sum.spec).method);
}

}  // namespace car
