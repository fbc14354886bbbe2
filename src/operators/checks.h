// Checks what callers pass. Each function throws std::invalid_argument, naming the argument.
#pragma once

#include <stdexcept>

#include "format/bags.h"
#include "format/text.h"

namespace car {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

std::string shapeOf(std::span<const int64_t> sizes);

/// Returns the layout of a tensor that must have the dtype and shape of `input`.
Layout likeInput(const TensorView& view, const char* argument, const TensorView& input,
                 const char* inputName = "input");

void checkWritable(const Layout& tensor, const char* argument);
void checkAlignedForGpu(const Layout& tensor, const char* argument);
void checkCodec(DType dtype, Codec codec);
void checkReduction(DType dtype, ReduceOp op, Codec codec);
Elements checkedIntegers(const TensorView& view, const char* argument, bool anyShape = false);

/// Any weights must be floating, with one for each index.
void checkWeights(const std::optional<TensorView>& weights, const TensorView& indices,
                  const char* argument);

struct Member {
  int rank;
  int worldSize;
};

void checkRank(int rank, const char* argument, Member self);

inline uint8_t tagOf(const TensorView& view) {
  return view.dtype == DType::kByte ? view.tag : 0;
}

}  // namespace car
