// A stream for the part of a call that runs beside the rest.
#pragma once

#include "link/cuda_api.h"

namespace car {

/// Its kernels have the highest priority. The GPU must be current to make, use or destroy it.
class SideStream {
 public:
  /// A place on a stream, for which another may wait.
  class Mark {
   public:
    void set(cudaStream_t stream) const;
    void await(cudaStream_t stream) const;

   private:
    Event event_ = makeEvent();
  };

  SideStream();

  /// Returns the side stream, or `main` while the side stream is part of another capture.
  cudaStream_t beside(cudaStream_t main) const;

 private:
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
};

}  // namespace car
