// The local steps on the CPU.
#pragma once

#include "compute/row_compute.h"

namespace car {

/// Each level includes the ones before it, and all give the same bits.
enum class VectorLevel : uint8_t { kBaseline, kAvx2, kAvx512 };

VectorLevel bestVectorLevel();

class CpuCompute final : public Compute {
 public:
  explicit CpuCompute(VectorLevel level = bestVectorLevel()) : level_(level) {}

  size_t alignment() const override { return 1; }
  void pack(const Layout& from, int64_t begin, int64_t count, std::byte* to) override;
  void unpack(const std::byte* from, const Layout& to, int64_t begin, int64_t count) override;
  void reduce(std::span<const std::byte* const> sources, std::byte* output, int64_t count,
              const Reduction& reduction) override;
  void encode(Codec codec, DType dtype, const std::byte* input, std::byte* codes,
              int64_t count) override;
  void reduceCodes(Codec codec, std::span<const std::byte* const> sources, std::byte* codes,
                   int64_t count, const Reduction& reduction) override;
  void decode(Codec codec, DType dtype, const std::byte* codes, std::byte* output, int64_t count,
              const Bias& bias) override;
  void activate(const GatedRows& input, std::byte* output) override;
  void dequantize(const QuantizedWeight& weight, DType dtype, std::byte* output) override;

 private:
  VectorLevel level_;
};

class CpuRows final : public RowCompute {
 public:
  void group(const Layout& indices, std::span<const int64_t> runs, int64_t tableRows,
             const Groups& groups, GroupCount* groupCount) override;
  void sum(const RowSum& task) override;
};

}  // namespace car
