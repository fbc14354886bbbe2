#include "operators/linear/gpu_side_stream.h"

namespace car {
namespace {

// Returns the ID of the capture that the stream is in, or 0 if it is in none.
unsigned long long captureOf(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  checkCuda(cudaStreamGetCaptureInfo(stream, &status, &id), "asking about a capture");
  return status == cudaStreamCaptureStatusNone ? 0 : id;
}

}  // namespace

void SideStream::Mark::set(cudaStream_t stream) const {
  checkCuda(cudaEventRecord(event_.get(), stream), "ordering the parts of a call");
}

void SideStream::Mark::await(cudaStream_t stream) const {
  checkCuda(cudaStreamWaitEvent(stream, event_.get()), "ordering the parts of a call");
}

SideStream::SideStream() {
  int highest = 0;
  checkCuda(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "creating a stream");
  cudaStream_t stream = nullptr;
  checkCuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
            "creating a stream");
  stream_.reset(stream);
}

cudaStream_t SideStream::beside(cudaStream_t main) const {
  const unsigned long long own = captureOf(stream_.get());
  return own == 0 || own == captureOf(main) ? stream_.get() : main;
}

}  // namespace car
