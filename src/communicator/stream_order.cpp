#include "communicator/stream_order.h"

#include "link/background.h"

namespace car {
namespace {

// CUDA allows no call into it from this callback, so another thread releases the resource.
void releaseLater(void* resource) {
  runInBackground([resource] { delete static_cast<std::shared_ptr<void>*>(resource); });
}

// A capturing stream cannot be queried, but torch.cuda.graph begins a capture with the device idle.
bool isDone(cudaStream_t stream) {
  if (isCapturing(stream)) {
    return true;
  }
  const BesideCapture besideCapture;
  const cudaError_t result = cudaStreamQuery(stream);
  if (result != cudaErrorNotReady) {
    checkCuda(result, "waiting for a stream");
  }
  return result == cudaSuccess;
}

}  // namespace

bool StreamOrder::enter(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  checkCuda(cudaStreamGetCaptureInfo(stream, &status, &id, &graph_), "asking about a capture");
  if (status == cudaStreamCaptureStatusInvalidated) {
    throwCuda(cudaErrorStreamCaptureInvalidated, "capturing a call");
  }
  if (status == cudaStreamCaptureStatusActive) {
    if (capturedStream_ == nullptr || id != captureId_) {
      hasRetained_ = false;
    } else if (stream != capturedStream_) {
      checkCuda(cudaStreamWaitEvent(stream, afterCaptured_.get()), "ordering captured calls");
    }
    captureId_ = id;
    capturedStream_ = stream;
    return true;
  }
  if (eagerPending_ && stream != eagerStream_ && !isCapturing(eagerStream_)) {
    checkCuda(cudaEventRecord(afterEager_.get(), eagerStream_), "ordering calls across streams");
    checkCuda(cudaStreamWaitEvent(stream, afterEager_.get()), "ordering calls across streams");
  }
  eagerStream_ = stream;
  eagerPending_ = true;
  return false;
}

void StreamOrder::leaveCapture(cudaStream_t stream) {
  checkCuda(cudaEventRecord(afterCaptured_.get(), stream), "ordering captured calls");
}

void StreamOrder::retain(std::shared_ptr<void> resource) const {
  cudaUserObject_t object = nullptr;
  checkCuda(cudaUserObjectCreate(&object, new std::shared_ptr<void>(std::move(resource)),
                                 releaseLater, 1, cudaUserObjectNoDestructorSync),
            "tying memory to a graph");
  checkCuda(cudaGraphRetainUserObject(graph_, object, 1, cudaGraphUserObjectMove),
            "tying memory to a graph");
}

void StreamOrder::retainOnce(std::shared_ptr<void> resource) {
  if (!hasRetained_) {
    retain(std::move(resource));
    hasRetained_ = true;
  }
}

bool StreamOrder::isIdle(cudaStream_t stream) {
  eagerPending_ = eagerPending_ && !isDone(eagerStream_);
  return !eagerPending_ && isDone(stream);
}

}  // namespace car
