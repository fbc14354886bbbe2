// Orders a communicator's calls across streams, and ties what they use to the capturing graphs.
#pragma once

#include <memory>

#include "link/cuda_api.h"

namespace car {

/// The GPU must be current whenever a StreamOrder is made, used or destroyed.
class StreamOrder {
 public:
  /// Makes `stream` wait for the previous call. Returns whether it is capturing.
  bool enter(cudaStream_t stream);

  /// This must follow an `enter` that returned true, once the call is queued.
  void leaveCapture(cudaStream_t stream);

  /// Keeps `resource` for as long as the graph that is being captured, or any copy of it, exists.
  /// CUDA charges some microseconds for that in every replay.
  void retain(std::shared_ptr<void> resource) const;

  /// Does what `retain` does, only the first time that it is called in a capture.
  void retainOnce(std::shared_ptr<void> resource);

  /// Whether the eager calls so far, and `stream`, are done.
  bool isIdle(cudaStream_t stream);

 private:
  /// The event is recorded only when the stream changes, which costs the usual call nothing.
  Event afterEager_ = makeEvent();
  cudaStream_t eagerStream_ = nullptr;
  bool eagerPending_ = false;

  Event afterCaptured_ = makeEvent();
  cudaStream_t capturedStream_ = nullptr;
  cudaGraph_t graph_ = nullptr;
  unsigned long long captureId_ = 0;
  bool hasRetained_ = false;
};

}  // namespace car
