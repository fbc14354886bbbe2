#include "operators/checks.h"

#include <algorithm>

#include "format/codec.h"

namespace car {
std::string shapeOf(std::span<const int64_t> sizes) {
  std::string text;
  for (const int64_t size : sizes) {
    text += concat(text.empty() ? "" : ", ", size);
  }
  return "[" + text + "]";
}

Layout likeInput(const TensorView& view, const char* argument, const TensorView& input,
                 const char* inputName) {
  if (view.dtype != input.dtype || !std::ranges::equal(view.sizes, input.sizes)) {
    refuse(argument, " is ", name(view.dtype), " ", shapeOf(view.sizes), "; it must be like ",
           inputName, ", ", name(input.dtype), " ", shapeOf(input.sizes));
  }
  return {view, argument};
}

void checkWritable(const Layout& tensor, const char* argument) {
  if (tensor.repeatsElements()) {
    refuse(argument,
           " has elements that share memory, so it cannot hold the result; clone it first");
  }
}

void checkAlignedForGpu(const Layout& tensor, const char* argument) {
  if (!tensor.isFlat(kVectorBytes)) {
    refuse(argument, " must be aligned to ", kVectorBytes, " bytes on a GPU");
  }
}

void checkCodec(DType dtype, Codec codec) {
  if (codec > Codec::kLossless) {
    refuse("codec is not a value of its enumeration");
  }
  if (unlessLossless(codec) != Codec::kNone && !isFloating(dtype)) {
    refuse("codec '", name(codec), "' needs a floating dtype of 16 bits or more, and input is ",
           name(dtype), "; convert it, or use codec='none'");
  }
}

void checkReduction(DType dtype, ReduceOp op, Codec codec) {
  if (op > ReduceOp::kMin) {
    refuse("op is not a value of its enumeration");
  }
  if (dtype == DType::kByte) {
    refuse("input is of bytes, which can only be moved");
  }
  checkCodec(dtype, codec);
  if (unlessLossless(codec) != Codec::kNone && isExtremum(op)) {
    refuse("codec '", name(codec), "' is for op 'sum' and 'avg', not '", name(op),
           "'; use codec='none'");
  }
  if (op == ReduceOp::kAvg && !isFloating(dtype)) {
    refuse("op 'avg' needs a floating dtype, and input is ", name(dtype),
           "; convert it, or use op='sum'");
  }
}

Elements checkedIntegers(const TensorView& view, const char* argument, bool anyShape) {
  if (isFloating(view.dtype)) {
    refuse(argument, " must be int32 or int64, not ", name(view.dtype));
  }
  if (!anyShape && view.sizes.size() != 1) {
    refuse(argument, " must have one dimension, not shape ", shapeOf(view.sizes));
  }
  return Elements(Layout(view, argument));
}

void checkWeights(const std::optional<TensorView>& weights, const TensorView& indices,
                  const char* argument) {
  if (weights &&
      (!isFloating(weights->dtype) || !std::ranges::equal(weights->sizes, indices.sizes))) {
    refuse(argument, " is ", name(weights->dtype), " ", shapeOf(weights->sizes),
           "; it must be floating, with the shape of indices, ", shapeOf(indices.sizes));
  }
}

void checkRank(int rank, const char* argument, Member self) {
  if (rank < 0 || rank >= self.worldSize) {
    refuse(argument, " must be a rank within the group, from 0 to ", self.worldSize - 1, ", not ",
           rank);
  }
}

}  // namespace car
