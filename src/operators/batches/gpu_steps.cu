#include <cstring>

#include "operators/batches/gpu_steps.cuh"

namespace car {
namespace {

struct Words {
  static constexpr size_t kCount = 256;

  int64_t at[kCount];
};

__global__ void storeWordsKernel(CAR_PARAMETER Words words, int64_t* to) {
  to[threadIdx.x] = words.at[threadIdx.x];
}

}  // namespace

Borrowed GpuSteps::uploadWords(std::span<const std::byte> bytes) const {
  Borrowed copy = borrow(bytes.size());
  for (size_t done = 0; done < bytes.size(); done += sizeof(Words)) {
    const size_t size = std::min(bytes.size() - done, sizeof(Words));
    Words words{};
    std::memcpy(&words, &bytes[done], size);
    launch<storeWordsKernel>({1, static_cast<unsigned>(size / sizeof(int64_t)), on_.stream}, words,
                             reinterpret_cast<int64_t*>(copy.get() + done));
  }
  return copy;
}

}  // namespace car
