// The allocators behind Communicator.memory_pool. Torch's caching allocator takes whole segments
// from them, and cuts those into tensors itself.

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "arguments.h"
#include "interrupts.h"
#include "kernel.h"
#include "registry.h"

namespace mylib {
namespace {

// Torch gives an allocator's functions no context, so each pool has a function of its own.
constexpr size_t kMaxPools = 64;

class Pool {
 public:
  bool isVacant() const { return !isOpen_ && segments_.empty(); }

  void open(std::shared_ptr<void> memory, size_t bytes) {
    memory_ = std::move(memory);
    bytes_ = bytes;
    isOpen_ = true;
  }

  // The memory stays until the last segment has come back.
  void close() {
    isOpen_ = false;
    giveBack(nullptr);
  }

  // Returns the first gap that is large enough, or null. Torch's segments are multiples of 2 MiB.
  void* take(size_t bytes) {
    auto* const first = static_cast<std::byte*>(memory_.get());
    size_t offset = 0;
    for (const auto& [segment, size] : segments_) {
      const auto begin = static_cast<size_t>(static_cast<std::byte*>(segment) - first);
      if (begin - offset >= bytes) {
        break;
      }
      offset = begin + size;
    }
    if (first == nullptr || bytes_ - offset < bytes) {
      return nullptr;
    }
    return segments_.emplace(first + offset, bytes).first->first;
  }

  // Ignores a segment of another pool.
  void giveBack(void* segment) {
    segments_.erase(segment);
    if (isVacant()) {
      memory_.reset();
    }
  }

 private:
  std::shared_ptr<void> memory_;
  size_t bytes_ = 0;
  bool isOpen_ = false;
  std::map<void*, size_t> segments_;
};

struct Pools {
  std::mutex mutex;
  std::array<Pool, kMaxPools> at;
};

// The pools are never destroyed, because torch may free segments while the process exits.
Pools& pools() {
  static auto* const instance = new Pools;
  return *instance;
}

template <size_t kPool>
void* allocateSegment(size_t bytes, int /*device*/, car::Stream /*stream*/) {
  const std::scoped_lock lock(pools().mutex);
  return pools().at[kPool].take(bytes);
}

void freeSegment(void* segment, size_t /*bytes*/, int /*device*/, car::Stream /*stream*/) {
  const std::scoped_lock lock(pools().mutex);
  for (Pool& pool : pools().at) {
    pool.giveBack(segment);
  }
}

constexpr auto kAllocators = []<size_t... kPool>(std::index_sequence<kPool...> /*pools*/) {
  return std::array{&allocateSegment<kPool>...};
}(std::make_index_sequence<kMaxPools>());

// Returns the pool's number, and the addresses of its two functions.
void openPool(StableIValue* stack) {
  const auto communicator = registry::byHandle(unboxInteger(stack[0]));
  const auto bytes = static_cast<size_t>(unboxInteger(stack[1]));
  std::shared_ptr<void> memory;
  untilInterrupted([&] { memory = communicator->allocatePool(bytes); });
  const std::scoped_lock lock(pools().mutex);
  const auto number =
      static_cast<size_t>(std::ranges::find_if(pools().at, &Pool::isVacant) - pools().at.begin());
  if (number == kMaxPools) {
    throw car::Error("a process can have " + std::to_string(kMaxPools) +
                     " memory pools; drop one and its tensors, and call torch.cuda.empty_cache()");
  }
  pools().at.at(number).open(std::move(memory), bytes);
  stack[0] = number;
  stack[1] = reinterpret_cast<StableIValue>(kAllocators.at(number));
  stack[2] = reinterpret_cast<StableIValue>(&freeSegment);
}

void closePool(StableIValue* stack) {
  const std::scoped_lock lock(pools().mutex);
  pools().at.at(unboxInteger(stack[0])).close();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_mylib, library) {
  library.def("open_pool(int handle, int size) -> (int, int, int)");
  library.def("close_pool(int number) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_mylib, CompositeExplicitAutograd, library) {
  library.impl("open_pool", kernel<openPool>);
  library.impl("close_pool", kernel<closePool>);
}

}  // namespace mylib
