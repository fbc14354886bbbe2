// The sparse allreduce's local steps on the CPU.
#pragma once

#include "compute/row_compute.h"

namespace car {

class CpuRows final : public RowCompute {
 public:
  void group(const Layout& indices, std::span<const int64_t> runs, int64_t tableRows,
             const Groups& groups, GroupCount* groupCount) override;
  void sum(const RowSum& task) override;
};

}  // namespace car
