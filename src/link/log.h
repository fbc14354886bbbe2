// What a rank tells of itself: lines on standard error, and ranges in a profiler.
#pragma once

#include <cstdint>
#include <string>

#include "format/text.h"

namespace car {

class Log {
 public:
  enum class Level : uint8_t { kOff, kInfo, kDebug };

  Log() = default;

  /// Reads MYLIB_LOG. Throws std::invalid_argument for an unknown level.
  Log(int rank, int worldSize);

  bool has(Level level) const { return level <= level_; }

  template <class... Parts>
  void say(Level level, const Parts&... parts) const {
    if (has(level)) [[unlikely]] {
      write(concat(parts...));
    }
  }

 private:
  void write(const std::string& line) const;

  Level level_ = Level::kOff;
  std::string prefix_;
};

/// An NVTX range, in a build with CUDA.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();

  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace car
