#include "operators/norm/quantized_norm.h"

#include "format/hash.h"
#include "operators/checks.h"

namespace car {
namespace {

ScaleMap mapOf(BlockFormat format, ScaleLayout layout, int64_t rows, int64_t width) {
  return {rows, width >> BlockScaling{format}.blockShift(), layout};
}

void checkFormat(const BlockOutput& output, int64_t width) {
  if (output.format > BlockFormat::kFp8Ue8m0 || output.scaleLayout > ScaleLayout::kPacked) {
    refuse("format or scale_layout is not a value of its enumeration");
  }
  if (const int size = 1 << BlockScaling{output.format}.blockShift();
      width == 0 || width % size != 0) {
    refuse("format '", name(output.format), "' needs rows of whole blocks of ", size,
           " elements, and those of input have ", width);
  }
}

std::optional<Layout> checkedGlobalScale(const BlockOutput& output) {
  const auto& given = output.globalScale;
  if (given.has_value() != (output.format == BlockFormat::kNvFp4)) {
    refuse("format '", name(output.format), given ? "' takes no" : "' needs a", " global_scale");
  }
  if (!given) {
    return std::nullopt;
  }
  const Layout scale(*given, "global_scale");
  if (scale.count != 1 || scale.dtype != DType::kFloat32) {
    refuse("global_scale must be one float32, and is ", name(given->dtype), " ",
           shapeOf(given->sizes));
  }
  return scale;
}

// A kernel writes its results while it still reads its inputs.
void checkRoom(std::span<uint8_t> room, int64_t bytes, const char* argument,
               std::span<const std::optional<Layout>> others) {
  if (std::ssize(room) != bytes) {
    refuse(argument, " must have ", bytes, " bytes, and has ", room.size());
  }
  for (const auto& other : others) {
    if (other && other->overlaps(room.data(), room.size())) {
      refuse(argument, " overlaps another argument; pass separate tensors");
    }
  }
}

}  // namespace

BlockShapes blockShapesOf(BlockFormat format, ScaleLayout layout, int64_t rows, int64_t width) {
  const ScaleMap map = mapOf(format, layout, rows, width);
  const int64_t codeColumns = width / (BlockScaling{format}.hasFp4Codes() ? 2 : 1);
  if (layout == ScaleLayout::kPacked) {
    return {codeColumns, map.storedBlocks() / ScaleMap::kTileBlocks,
            map.storedRows() * ScaleMap::kTileBlocks};
  }
  return {codeColumns, map.storedRows(), map.storedBlocks()};
}

QuantizedNorm checkedQuantizedNorm(const TensorView& input, const TensorView& weight,
                                   const BlockOutput& output, const TensorView& residualOut,
                                   const NormOptions& options) {
  NormedAllreduce norm = checkedNorm(input, weight, output.normed, residualOut, options);
  const NormTask& task = norm.task;
  const int64_t width = task.weight.count;
  checkFormat(output, width);
  const std::optional<Layout> globalScale = checkedGlobalScale(output);
  const ScaledBlocks blocks{
      {output.format},
      mapOf(output.format, output.scaleLayout, task.sums.count / width, width),
      output.codes.data(),
      output.scales.data()};
  const std::optional<Layout> normed =
      output.normed ? std::optional(Layout(*output.normed, "normed")) : std::nullopt;
  const std::array<std::optional<Layout>, 7> others{
      norm.sum.input, norm.sum.bias, task.sums, task.weight, task.residual, globalScale, normed};
  checkRoom(output.codes, blocks.codeBytes(), "codes", others);
  checkRoom(output.scales, blocks.map.bytes(), "scales", others);
  const auto endOf = [](std::span<uint8_t> room) { return room.data() + room.size(); };
  if (std::less()(blocks.codes, endOf(output.scales)) &&
      std::less()(blocks.scales, endOf(output.codes))) {
    refuse("codes overlaps scales; pass separate tensors");
  }
  if (globalScale &&
      (globalScale->overlaps(task.sums) || (normed && globalScale->overlaps(*normed)))) {
    refuse("global_scale overlaps an output; pass separate tensors");
  }
  norm.spec.kind = Operator::kRmsNormQuant;
  norm.spec.digest = digestOf(norm.spec.digest, output.format, output.scaleLayout);
  return {norm, blocks, globalScale};
}

NormedAllreduce QuantizedNorm::withResultIn(Borrowed& room, const MemoryAccess& memory) const {
  NormedAllreduce plain = norm;
  if (plain.task.normed == nullptr && plain.task.sums.count > 0) {
    room = beforeSending(memory).borrow(plain.task.sums.bytes());
    plain.task.normed = room.get();
  }
  return plain;
}

}  // namespace car
