#include "link/log.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
namespace {
void nvtxRangePushA(const char* /*name*/) {}
void nvtxRangePop() {}
}  // namespace
#endif

namespace car {

Log::Log(int rank, int worldSize) {
  const char* given = std::getenv("MYLIB_LOG");
  const std::string_view level = given != nullptr ? given : "";
  if (level == "info" || level == "debug") {
    level_ = level == "info" ? Level::kInfo : Level::kDebug;
  } else if (!level.empty() && level != "off") {
    throw std::invalid_argument(
        concat("MYLIB_LOG must be 'off', 'info' or 'debug', not '", level, "'"));
  }
  static std::atomic<int> made{0};
  prefix_ = concat("[mylib ", getpid(), ".", ++made, ", rank ", rank, " of ", worldSize, "] ");
}

// Writes the line in one piece, so that the lines of different ranks do not mix.
void Log::write(const std::string& line) const {
  const std::string whole = prefix_ + line + '\n';
  std::fwrite(whole.data(), 1, whole.size(), stderr);
}

ProfilerRange::ProfilerRange(const char* name) {
  nvtxRangePushA(name);
}

ProfilerRange::~ProfilerRange() {
  nvtxRangePop();
}

}  // namespace car
