// Takes the place of the CUDA engine in a build without nvcc.

#include "communicator/engine.h"

namespace car {

std::shared_ptr<Engine> makeCudaEngine(Bootstrap& /*bootstrap*/, Agreement /*agreement*/,
                                       const Options& /*options*/) {
  throw Error(
      "this build of the library has no CUDA kernels; build it again with nvcc on PATH, or use the "
      "CPU as the device");
}

}  // namespace car
