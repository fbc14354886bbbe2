// The sparse allreduce's local steps on a GPU.
#pragma once

#include "compute/row_compute.h"

namespace car {

class CudaRows final : public RowCompute {
 public:
  CudaRows(const MemoryAccess& memory, Stream stream) : memory_(memory), stream_(stream) {}

  void group(const Layout& indices, std::span<const int64_t> runs, int64_t tableRows,
             const Groups& groups, GroupCount* groupCount) override;
  void sum(const RowSum& task) override;

 private:
  const MemoryAccess& memory_;
  Stream stream_;
};

}  // namespace car
