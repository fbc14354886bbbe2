// A stream for the part of a call that runs beside the rest.
#pragma once

#include "link/cuda_api.h"

namespace car {

/// Made, used and destroyed with the GPU current. Its kernels go before others that are waiting.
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

  /// Returns `main` itself while this one is part of another capture.
  cudaStream_t beside(cudaStream_t main) const;

 private:
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
};

}  // namespace car
