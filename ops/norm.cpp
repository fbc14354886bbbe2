// torch.ops.mylib.car_allreduce_rmsnorm, and its forms with a quantized result.

#include <bit>

#include "arguments.h"
#include "definitions.h"
#include "interrupts.h"
#include "kernel.h"
#include "target.h"

namespace mylib {
namespace {

// The arguments of all these operators. Their schemas end with weight_offset, codec and group_name.
struct Norm {
  Norm(const StableIValue* stack, const StableIValue* ending)
      : input(stack[0]),
        residual(Tensor::optional(stack[1])),
        weight(stack[2]),
        bias(Tensor::optional(stack[4])),
        codec(ending[1]),
        target(Text(ending[2]), input),
        options{.eps = std::bit_cast<double>(stack[3]),
                .weightOffset = std::bit_cast<double>(ending[0])} {}

  /// Converts the arguments, and returns a new tensor for residual_out.
  Tensor convert() {
    inputView = input.view("input", target.device);
    weightView = weight.view("weight", target.device);
    options.residual = viewOf(residual, "residual", target.device);
    options.bias = viewOf(bias, "bias", target.device);
    options.codec = parseCodec(codec.view());
    Tensor sums = input.emptyLike();
    sumsView = sums.mutableView("output", target.device);
    return sums;
  }

  Tensor input;
  std::optional<Tensor> residual;
  Tensor weight;
  std::optional<Tensor> bias;
  Text codec;
  Target target;
  car::NormOptions options;
  car::TensorView inputView;
  car::TensorView weightView;
  car::TensorView sumsView;
};

void rmsNorm(StableIValue* stack) {
  Norm norm(stack, stack + 5);
  const Target& target = norm.target;
  auto [sums, normed] = target.prepare([&] {
    Tensor first = norm.convert();
    return std::pair(std::move(first), norm.input.emptyLike());
  });
  const car::TensorView output = normed.mutableView("output", target.device);
  untilInterrupted([&] {
    target.communicator->allreduceRmsNorm(norm.inputView, norm.weightView, output, norm.sumsView,
                                          norm.options, target.stream);
  });
  stack[0] = std::move(normed).box();
  stack[1] = std::move(sums).box();
}

// Any shape does for arguments that the library refuses.
std::vector<int64_t> shapeOfScales(std::span<const int64_t> input, int64_t blockSize) {
  std::vector shape(input.begin(), input.end());
  if (!shape.empty()) {
    shape.back() = blockSize > 0 ? shape.back() / blockSize : 1;
  }
  return shape;
}

void rmsNormFp8(StableIValue* stack) {
  const std::optional<Tensor> scale = Tensor::optional(stack[5]);
  Norm norm(stack, stack + 7);
  const Target& target = norm.target;
  car::Fp8Output output{.blockSize = unboxInteger(stack[6])};
  auto [sums, codes, scales] = target.prepare([&] {
    Tensor first = norm.convert();
    output.staticScale = viewOf(scale, "scale", target.device);
    const Tensor& input = norm.input;
    const auto shape = shapeOfScales(input.sizes(), output.blockSize);
    return std::tuple(std::move(first),
                      input.empty(input.sizes(), aoti_torch_dtype_float8_e4m3fn()),
                      input.empty(scale ? scale->sizes() : shape, aoti_torch_dtype_float32(),
                                  output.blockSize > 0));
  });
  output.codes = static_cast<uint8_t*>(const_cast<void*>(codes.data()));
  output.scales = scales.mutableView("output", target.device);
  untilInterrupted([&] {
    target.communicator->allreduceRmsNormFp8(norm.inputView, norm.weightView, output, norm.sumsView,
                                             norm.options, target.stream);
  });
  stack[0] = std::move(codes).box();
  stack[1] = std::move(scales).box();
  stack[2] = std::move(sums).box();
}

// Returns the codes and the scales. Any shapes do for arguments that the library refuses.
std::pair<Tensor, Tensor> newBlocks(const Tensor& input, const car::BlockOutput& output) {
  std::vector shape(input.sizes().begin(), input.sizes().end());
  shape.resize(std::max<size_t>(shape.size(), 1));
  const int64_t width = shape.back();
  const car::BlockShapes shapes = car::blockShapesOf(output.format, output.scaleLayout,
                                                     width > 0 ? input.count() / width : 0, width);
  const int32_t fp8 = aoti_torch_dtype_float8_e4m3fn();
  const int32_t bytes = aoti_torch_dtype_uint8();
  shape.back() = shapes.codeColumns;
  Tensor codes = input.empty(shape, shapes.codeColumns < width ? bytes : fp8);
  shape.back() = shapes.scaleColumns;
  if (output.scaleLayout != car::ScaleLayout::kLinear) {
    shape = {shapes.scaleRows, shapes.scaleColumns};
  }
  return {std::move(codes),
          input.empty(shape, output.format == car::BlockFormat::kNvFp4 ? fp8 : bytes)};
}

void rmsNormQuant(StableIValue* stack) {
  const std::optional<Tensor> globalScale = Tensor::optional(stack[5]);
  const Text format(stack[6]);
  const Text layout(stack[7]);
  const bool keepsNormed = torch::stable::detail::to<bool>(stack[8]);
  Norm norm(stack, stack + 9);
  const Target& target = norm.target;
  car::BlockOutput output;
  auto [sums, blocks, normed] = target.prepare([&] {
    Tensor first = norm.convert();
    output.format = parse(format.view(), "format", car::BlockFormat::kFp8Ue8m0);
    output.scaleLayout = parse(layout.view(), "scale_layout", car::ScaleLayout::kPacked);
    output.globalScale = viewOf(globalScale, "global_scale", target.device);
    const Tensor& input = norm.input;
    return std::tuple(
        std::move(first), newBlocks(input, output),
        keepsNormed ? input.emptyLike() : input.empty(std::array<int64_t, 1>{0}, input.dtype()));
  });
  const auto bytesOf = [](const Tensor& tensor) {
    return std::span(static_cast<uint8_t*>(tensor.mutableData()), tensor.count());
  };
  output.codes = bytesOf(blocks.first);
  output.scales = bytesOf(blocks.second);
  if (keepsNormed) {
    output.normed = normed.mutableView("output", target.device);
  }
  untilInterrupted([&] {
    target.communicator->allreduceRmsNormQuant(norm.inputView, norm.weightView, output,
                                               norm.sumsView, norm.options, target.stream);
  });
  stack[0] = std::move(blocks.first).box();
  stack[1] = std::move(blocks.second).box();
  stack[2] = std::move(sums).box();
  stack[3] = std::move(normed).box();
}

constexpr std::array<Definition, 3> kDefinitions{{
    {"allreduce_rmsnorm",
     "Tensor input, Tensor? residual, Tensor weight, float eps, Tensor? bias=None, *, "
     "float weight_offset=0.0, str codec=\"none\"",
     "(Tensor normed, Tensor residual_out)", kernel<rmsNorm>},
    {"allreduce_rmsnorm_fp8",
     "Tensor input, Tensor? residual, Tensor weight, float eps, Tensor? bias=None, "
     "Tensor? scale=None, *, int block_size=0, float weight_offset=0.0, str codec=\"none\"",
     "(Tensor quantized, Tensor scale_out, Tensor residual_out)", kernel<rmsNormFp8>},
    {"allreduce_rmsnorm_quant",
     "Tensor input, Tensor? residual, Tensor weight, float eps, Tensor? bias=None, "
     "Tensor? global_scale=None, *, str format, str scale_layout=\"linear\", "
     "bool keep_normed=False, float weight_offset=0.0, str codec=\"none\"",
     "(Tensor quantized, Tensor scales, Tensor residual_out, Tensor normed)", kernel<rmsNormQuant>},
}};

}  // namespace

MYLIB_REGISTER_COLLECTIVES(kDefinitions)

}  // namespace mylib
