// The local steps of a collective, on whichever device holds the data.
#pragma once

#include <span>

#include "format/activation.h"
#include "format/layout.h"
#include "format/weights.h"

namespace car {

/// Element i of a result gets `data[(phase + i) % period]`. Null data means no bias.
struct Bias {
  const std::byte* data = nullptr;
  uint32_t period = 1;
  uint32_t phase = 0;
};

struct Reduction {
  DType dtype;
  ReduceOp op;
  Bias bias;
};

class Compute {
 public:
  virtual ~Compute() = default;

  /// Returns the alignment in bytes that `reduce` needs of pointers, and a bias's period and phase.
  virtual size_t alignment() const = 0;

  /// Copies `count` elements, from logical index `begin` on, out of a tensor or into one.
  virtual void pack(const Layout& from, int64_t begin, int64_t count, std::byte* to) = 0;
  virtual void unpack(const std::byte* from, const Layout& to, int64_t begin, int64_t count) = 0;

  /// Reduces the sources in their order. `output` may be one of them. On a GPU they must be evenly
  /// spaced, so that any number of them fits in a kernel's arguments.
  virtual void reduce(std::span<const std::byte* const> sources, std::byte* output, int64_t count,
                      const Reduction& reduction) = 0;

  /// Codes are whole blocks, aligned to a vector. `count` is in elements.
  virtual void encode(Codec codec, DType dtype, const std::byte* input, std::byte* codes,
                      int64_t count) = 0;

  /// Sums the decoded sources as `reduce` would, without the bias, and encodes the result.
  virtual void reduceCodes(Codec codec, std::span<const std::byte* const> sources, std::byte* codes,
                           int64_t count, const Reduction& reduction) = 0;

  /// Decodes `count` elements, adds the bias, and then rounds them to `dtype`.
  virtual void decode(Codec codec, DType dtype, const std::byte* codes, std::byte* output,
                      int64_t count, const Bias& bias) = 0;

  /// These two write the dense operands of a GEMM. A weight's `dtype` has 16 bits.
  virtual void activate(const GatedRows& input, std::byte* output) = 0;
  virtual void dequantize(const QuantizedWeight& weight, DType dtype, std::byte* output) = 0;
};

}  // namespace car
