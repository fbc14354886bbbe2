// Takes the place of the CUDA engine in a build without nvcc.

#include "communicator/engine.h"

namespace car {
namespace {

constexpr const char* kNoCuda =
    "this build of the library has no CUDA kernels; build it again with nvcc on PATH, or use the "
    "CPU as the device";

}  // namespace

std::shared_ptr<Engine> makeCudaEngine(Bootstrap& /*bootstrap*/, Agreement /*agreement*/,
                                       const Options& /*options*/) {
  throw Error(kNoCuda);
}

void computeOnGpu(int /*index*/, Stream /*stream*/, const std::function<void(Compute&)>& /*body*/) {
  throw Error(kNoCuda);
}

}  // namespace car
