// Measured choices of kernel, in place of the planner's predictions. docs/tuning.md has more.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace car {

/// The kernels for an allreduce without a codec on the custom route. All give the same bits.
enum class Kernel : uint8_t {
  kPushOneShot,
  kPushTwoShot,
  kPullOneShot,
  kPullTwoShot,
  kPushInTurns
};

struct Tuning {
  struct Range {
    /// The range ends at this size in bytes. It starts where the range before it ends.
    size_t upTo = 0;
    Kernel kernel = Kernel::kPullTwoShot;
    /// The kernel takes at most this many blocks. The default depends on the kernel.
    std::optional<int> blocks{};
  };

  /// The tuning is for this `Communicator::hardware()`, or for any if this is empty.
  std::string hardware{};
  /// The planner decides beyond the last range, and where a kernel cannot take a call.
  std::vector<Range> ranges{};
  /// This becomes the default of `Options::maxBytes`.
  std::optional<size_t> maxBytes{};
  /// This becomes the default of `Options::ncclWindow`, where a window is available.
  bool ncclWindow = false;
};

std::string_view name(Kernel kernel);

}  // namespace car
