// Runs a test's body in one process for each rank.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <vector>

#include "car/communicator.h"

namespace car::test {

class Rank {
 public:
  Rank(int number, int count, Device place, const std::filesystem::path& folder)
      : index(number), worldSize(count), device(place), store(folder) {}

  /// Collective.
  std::unique_ptr<Communicator> connect(Options options = {.timeout = std::chrono::seconds(60)});

  /// Collective. The ranks meet through the store.
  void barrier() { joinAll(""); }

  /// Collective. Returns the ranks' texts, one after another.
  std::string joinAll(const std::string& text);

  std::shared_ptr<void> allocate(size_t bytes) const;

  /// Copies between host and device, either way. Waits for the device before and after.
  void copy(void* to, const void* from, size_t bytes) const;

  template <class T>
  std::shared_ptr<void> upload(const std::vector<T>& values) const {
    auto memory = allocate(values.size() * sizeof(T));
    copy(memory.get(), values.data(), values.size() * sizeof(T));
    return memory;
  }

  template <class T>
  std::vector<T> download(const std::shared_ptr<void>& memory, size_t count) const {
    std::vector<T> values(count);
    copy(values.data(), memory.get(), count * sizeof(T));
    return values;
  }

  /// On a GPU, captures what `queue` puts on a stream, replays it, and returns its count of nodes.
  /// On the CPU, it calls `queue` and returns 0.
  size_t runInGraph(const std::function<void(Stream)>& queue, int replays = 1) const;

  bool onGpu() const { return device.type == DeviceType::kCuda; }

  /// Whether all ranks run on one GPU, which is a Hopper or later.
  bool sharesAHopperGpu() const;

  int index;
  int worldSize;
  Device device;
  FileStore store;

 private:
  int barriers_ = 0;
};

struct Placement {
  DeviceType device;
  int worldSize;
};

std::string nameOf(const testing::TestParamInfo<Placement>& info);
std::vector<Placement> placements(std::initializer_list<DeviceType> devices,
                                  std::initializer_list<int> worldSizes);

/// This fixture skips GPU placements if there is no GPU. Ranks share a GPU if there are too few.
class OnRanks : public testing::TestWithParam<Placement> {
 protected:
  void SetUp() override;

  /// Fails the test if a rank fails, throws, crashes or takes too long.
  static void run(const std::function<void(Rank&)>& body);
};

/// Returns the message of the exception that `body` throws, or an empty string.
template <class Exception>
std::string thrownBy(const std::function<void()>& body) {
  try {
    body();
  } catch (const Exception& error) {
    return error.what();
  }
  return {};
}

}  // namespace car::test
